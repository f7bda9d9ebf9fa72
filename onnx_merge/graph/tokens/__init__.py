"""The token axis of a transformer: how ops pass it on, and how to change its length."""
