"""Noise, accounting, the planner and the ledgers."""
