"""Speeds up code that was not written for this package."""
