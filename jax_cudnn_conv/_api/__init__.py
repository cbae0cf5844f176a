"""The public functions: they check their arguments and describe a chain."""
