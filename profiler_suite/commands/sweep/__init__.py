"""`sweep`: one small run for each combination of values."""
