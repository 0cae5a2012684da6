"""The commands of a deployed party."""
