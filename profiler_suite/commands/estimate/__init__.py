"""`estimate`: the memory and time of optimizers on a model too large to run here."""
