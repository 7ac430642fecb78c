"""Start workers, give them turns, and make results of what they measured. Nothing here imports torch."""
