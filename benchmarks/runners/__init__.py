"""Each framework's way to compile, run and time a case."""
