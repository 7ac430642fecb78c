"""`report`: render a stored run again."""
