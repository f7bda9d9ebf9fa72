"""The model as a net of nodes: how it is read, edited and written."""
