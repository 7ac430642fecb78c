"""Arithmetic on timed steps: which ones refresh, how much each weighs, and what they cost."""
