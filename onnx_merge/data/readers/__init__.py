"""Reads samples from arrays, pictures and text."""
