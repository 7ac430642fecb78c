"""Arithmetic on timed steps: which ones refresh, their weights in the amortized step, and what they cost."""
