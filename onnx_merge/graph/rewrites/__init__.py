"""Exact rewrites that bring a net into the forms which the layers and the tracer understand."""
