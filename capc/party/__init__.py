"""A deployed party: its folder, its service, and what its operator runs."""
