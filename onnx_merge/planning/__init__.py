"""From a target to the size of each thing that a move can shrink."""
