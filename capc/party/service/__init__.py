"""A guardian or an answerer as a long-lived process."""
