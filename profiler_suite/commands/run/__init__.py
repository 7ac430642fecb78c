"""`run` and `watch`: profile the optimizer inside a user's training loop, in their process."""
