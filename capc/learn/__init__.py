"""Teachers, the choice of queries, retraining and metrics."""
