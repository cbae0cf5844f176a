"""Exact rewrites of a convolution pass into one that hardware runs better."""
