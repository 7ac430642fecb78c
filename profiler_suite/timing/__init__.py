"""Arithmetic on steps: which ones refresh, how many to take, and what they cost. Nothing here imports torch."""
