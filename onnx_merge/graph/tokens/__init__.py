"""The token axis of a transformer: how ops pass it on, and how to change its length.

`axes.py` says how one op passes tokens on, and `edit.py` repairs a graph whose token axis got shorter. The rest is
token merging: `flow.py` finds where tokens can be merged, `encoder.py` plans how many, and `merging.py` rewrites the
graph with the step that `matching.py` writes.
"""
