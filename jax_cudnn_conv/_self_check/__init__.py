"""What `python -m jax_cudnn_conv` runs: the public functions against definitions in NumPy."""
