"""Reading profiler traces: unpack, scan, repair and nest their events. No torch."""
