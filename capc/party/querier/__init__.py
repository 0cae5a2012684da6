"""A deployed querier's work: asking, and learning from the answers."""
