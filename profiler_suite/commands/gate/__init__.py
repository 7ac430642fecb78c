"""`gate`: a verdict on two source trees, measured in turns. It shares the judging and the report of `compare`."""
