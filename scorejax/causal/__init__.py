"""A causal order, and its graph, under additive noise."""
