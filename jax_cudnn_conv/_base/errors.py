"""The package's own exception, and its logger."""

import logging

logger = logging.getLogger("jax_cudnn_conv")


class UnsupportedError(ValueError, RuntimeError):
    """The requested implementation, or this installation, cannot run the call."""
