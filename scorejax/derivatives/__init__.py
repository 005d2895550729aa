"""The derivatives of a score, and the geometry of the data that they describe."""
