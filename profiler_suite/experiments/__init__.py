"""Measuring optimizers side by side, and turning the measurements into results. Several commands share this."""
