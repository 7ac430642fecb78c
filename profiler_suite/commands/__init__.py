"""A folder for each command. `cli.py` parses and prints, `api.py` does the work, and `report.py` words the result."""
