"""Deciding what to measure and when, and driving the workers that do it. Nothing here imports torch."""
