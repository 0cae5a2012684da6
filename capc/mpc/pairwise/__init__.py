"""The vote between two parties, with no dealer. See docs/pairwise.md."""
