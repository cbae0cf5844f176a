"""Our own kernels as a back end."""
