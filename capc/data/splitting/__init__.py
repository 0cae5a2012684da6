"""A table's people, dealt out to the parts of a simulation."""
