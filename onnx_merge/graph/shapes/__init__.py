"""The shapes of values: as observed on one input, and as proved for all."""
