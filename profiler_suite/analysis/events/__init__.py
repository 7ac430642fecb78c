"""Figures from the events of one trace: ops, phases, idle time and communication."""
