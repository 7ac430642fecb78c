"""`race`: tune each optimizer, and time how soon it reaches the loss of a tuned baseline."""
