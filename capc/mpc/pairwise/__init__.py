"""The vote between two parties, with no dealer. See docs/protocol.md, "The pairwise vote"."""
