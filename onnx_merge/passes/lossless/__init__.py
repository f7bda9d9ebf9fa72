"""The lossless reduction: deletes constant, duplicate and unused units without changing any output."""
