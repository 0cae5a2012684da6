"""Texts and images as features: pixels, or the embeddings of a backbone."""
