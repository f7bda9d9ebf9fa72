"""What a model costs: its parameters, its multiply-accumulates, and its latency as predicted and as measured."""
