"""The rules that turn figures into findings, and the remedies that they advise."""
