"""What a model's outputs are, how far a candidate is from them, and whether it may be written."""
