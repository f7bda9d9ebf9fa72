"""Narrowing: deletes units, and lets the others stand in for them."""
