"""The edits that make a net cheaper. A lossy one that a budget may use is a `Move`."""
