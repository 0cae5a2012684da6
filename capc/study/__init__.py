"""Studies: a grid of simulations from one file, cached, resumable and summarised."""
