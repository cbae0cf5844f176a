"""Passes that are defined as several others, and run as those where no kernel takes them."""
