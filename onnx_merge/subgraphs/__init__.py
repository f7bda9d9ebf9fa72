"""Layers inside local functions, If, Loop and Scan: brought into one flat net, and put back."""
