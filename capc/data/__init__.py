"""Readers of users' records, and their partition among parties."""
