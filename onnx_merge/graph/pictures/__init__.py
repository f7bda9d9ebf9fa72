"""Runs a CNN on a smaller picture. `region.py` finds the nodes that can, and `shrinking.py` edits the graph."""
