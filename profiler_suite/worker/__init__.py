"""What runs inside a worker process: one optimizer on one workload."""
