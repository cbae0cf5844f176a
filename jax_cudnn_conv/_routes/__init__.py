"""How one pass runs on one device: cuDNN, our kernels or XLA, and the choice among them."""
