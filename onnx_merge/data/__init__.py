"""Calibration inputs, read or synthesised."""
