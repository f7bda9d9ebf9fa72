"""One report object, with text, JSON and HTML views of it."""
