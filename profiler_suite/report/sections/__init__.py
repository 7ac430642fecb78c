"""The tables, charts and sentences that several commands' reports share."""
