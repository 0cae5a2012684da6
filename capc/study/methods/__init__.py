"""What one run of a study trains: voting, the baselines, and label DP."""
