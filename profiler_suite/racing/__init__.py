"""The rules of a race: which trials to run next, as plain functions of the losses so far."""
