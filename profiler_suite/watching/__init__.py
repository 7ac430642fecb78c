"""Profiling inside somebody else's training loop, in their process."""
