"""Timing and profiling, in worker processes. `plan`, `process`, `protocol` and `timing` do not import torch."""
