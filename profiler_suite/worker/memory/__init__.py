"""Count the memory of an optimizer's step and of a model's passes, without allocating the model."""
