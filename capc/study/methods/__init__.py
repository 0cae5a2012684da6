"""What one cell of a study trains: voting, the baselines, and label DP."""
