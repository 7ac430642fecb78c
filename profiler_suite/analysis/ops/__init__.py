"""What an op is and does: its kind, its shapes, its work and rates, and the parameters that it belongs to."""
