"""`inspect`: rank and diagnose the ops of existing traces."""
