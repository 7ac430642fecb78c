"""The five built-in preconditioners. `options` and `blocking` do not import torch."""
