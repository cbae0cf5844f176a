"""JAX primitives for the passes: their derivatives, their vmap rules and their sharding."""
