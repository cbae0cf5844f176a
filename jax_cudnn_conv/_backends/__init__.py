"""What runs one pass on one device: cuDNN, our kernels or XLA."""
