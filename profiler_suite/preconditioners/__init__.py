"""The five built-in preconditioners. `options` and `blocking` do not import torch.

A `gate` on profsuite's own tree loads this package from the other tree, beside this tree's `declared` and `errors`.
So those two must keep the names that earlier versions of this package import.
"""
