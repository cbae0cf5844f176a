"""Chains of layers, and the strategies that run a chain as passes."""
