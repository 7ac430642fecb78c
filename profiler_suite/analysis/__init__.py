"""Plain functions from samples and events to figures and findings. Nothing here imports torch."""
