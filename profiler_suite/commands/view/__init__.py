"""`view`: TensorBoard on stored runs, with a tab of our own."""
