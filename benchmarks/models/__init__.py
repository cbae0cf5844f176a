"""The networks. Most are written once, over a small layer interface that every framework implements."""
