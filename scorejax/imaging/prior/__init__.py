"""Image priors that are defined by convolutional denoising networks, and their training."""
