"""Reading profiler traces: bytes, to events, to a tree, to figures. No torch."""
