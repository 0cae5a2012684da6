"""Noisy sums of one clipped vector for each person: the questions, a site's answer, and how to ask."""
