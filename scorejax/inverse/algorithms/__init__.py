"""SNORE and related plug-and-play algorithms for inverse problems."""
