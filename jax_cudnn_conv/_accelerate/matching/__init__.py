"""Finds the chains in a graph whose images are channels last."""
