"""What a model's outputs are, how far a candidate is from them, and whether it may be written.

A *candidate* is a compressed form of the *original* model. It is judged in four steps:

1. `parts.py` finds the values to compare, such as a detector's boxes and its scores.
2. `identify.py` decides what those values mean, and so builds a `Task` (`task.py`).
3. `judge.py` runs the candidate on held-out samples, and measures its `Distance` from the original (`distance.py`).
   `classes.py` does the same for each rare class, which an average would hide.
4. `gate.py` turns those measurements into an estimated drop of the score, and objects if that is too large.

`evaluator.py` takes these steps for a run. Where the user sets `--max-drop`, `score.py` takes the place of the last,
and can use labels, which `labels.py` matches with an output. `verify.py` checks the bytes that are to be written.
"""
