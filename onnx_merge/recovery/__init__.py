"""Wins accuracy back after a move: a layer-wise refit, then distillation."""
