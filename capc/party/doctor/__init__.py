"""`capc doctor`: checks of all that a round needs."""
