"""The clocks, counters and profiler that both a worker and a watched training loop use."""
