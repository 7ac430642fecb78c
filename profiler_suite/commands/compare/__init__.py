"""`compare`: a verdict on two stored runs, or what changed between two traces."""
