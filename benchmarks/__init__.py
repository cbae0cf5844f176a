"""Times jax_cudnn_conv beside XLA, Flax and PyTorch: `python -m benchmarks --help`."""
