"""Torch networks as students, and the ways to train them."""
