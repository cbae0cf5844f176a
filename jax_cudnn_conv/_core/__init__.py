"""Values that every layer shares: options, geometry, activations and the passes themselves."""
