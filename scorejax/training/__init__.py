"""Score-matching losses, the training loop, and the evaluation of a learned score."""
