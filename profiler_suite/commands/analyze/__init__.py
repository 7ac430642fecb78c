"""`analyze`: time, profile, rank and diagnose each optimizer of a config."""
