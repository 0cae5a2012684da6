"""A whole consortium on one table: teachers, queries, answers, retraining and scores."""
