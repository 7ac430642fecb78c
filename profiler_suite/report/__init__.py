"""Reports as plain blocks, their renderers, and the writing of a run. What a report says is up to its command."""
