"""The networks. Each is written once, over a small layer interface that every framework implements."""
