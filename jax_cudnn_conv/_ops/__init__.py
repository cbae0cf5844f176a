"""The public operations: they check arguments and compose passes under jax.custom_vjp."""
