"""The steps that native code can run. Each describes itself, and has a twin in plain JAX."""
