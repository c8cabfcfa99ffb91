"""The spatial transformer network of Jaderberg et al. 2015."""
