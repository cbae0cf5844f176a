"""The one JAX primitive that runs any pass, with its derivatives, vmap and sharding."""
