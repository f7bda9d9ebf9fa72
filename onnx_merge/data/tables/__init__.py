"""Reads delimited text files: tables of numbers, of texts and of labels.

`csv_file.read_csv` is the only reader. It turns a file into columns of strings, in the steps that `separator.py`,
`cells.py` and `header.py` hold. `numeric_table.py` turns such columns into a model's inputs.
"""
