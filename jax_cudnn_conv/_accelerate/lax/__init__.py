"""Sends the convolutions of `jax.lax` through this package."""
