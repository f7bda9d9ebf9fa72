"""Units (neurons, channels, heads): how they are traced, grouped and deleted."""
