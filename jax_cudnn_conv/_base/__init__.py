"""What every folder needs: options, errors, and the one door to JAX's internals."""
