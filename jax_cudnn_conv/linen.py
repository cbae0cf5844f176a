"""Flax Linen layers. `Conv`, `ConvTranspose` and `BatchNorm` replace Flax's by a change of import."""

from ._flax.linen import BatchNorm, Conv, ConvBatchNorm, ConvTranspose

__all__ = ["BatchNorm", "Conv", "ConvBatchNorm", "ConvTranspose"]
