"""Reads labels, and pairs them with the samples."""
