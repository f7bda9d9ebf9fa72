"""The graph: layers as parameter tables, op rules, groups of units, and edits."""
