"""The only code that touches model files."""
