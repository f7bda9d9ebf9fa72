"""The report of a run, and its views.

`model.py` has the fields, `build.py` fills them in, and `document.py` adds the views that the library hands out. The
terminal summary (`text.py`) and the page (`html.py`) share their sentences, which are in `lead.py` and `words.py`.
"""
