"""Reads samples from arrays, tables, images and text. `read.read` is the entry point.

A "feed" is what one run of the model takes: an array for each input. A "sample" is the smallest feed, which is one
row unless the model's batch size is fixed.
"""
