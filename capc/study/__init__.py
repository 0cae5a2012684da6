"""Simulations of a whole consortium on one machine, and their reports."""
