"""Statistics and verdicts on plain numbers."""
