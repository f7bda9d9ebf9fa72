"""Weighted ops as tables of parameters."""
