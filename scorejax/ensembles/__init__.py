"""`fit_score`, which trains, selects and normalizes an ensemble of score networks."""
