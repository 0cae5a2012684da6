"""One model for all members, trained on noisy sums of gradients, and how a site makes it its own."""
