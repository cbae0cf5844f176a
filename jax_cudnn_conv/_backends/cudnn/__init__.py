"""cuDNN as a back end."""
