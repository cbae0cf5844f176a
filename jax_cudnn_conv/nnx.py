"""Flax NNX layers. `Conv`, `ConvTranspose` and `BatchNorm` replace Flax's by a change of import."""

from ._flax.nnx import BatchNorm, Conv, ConvBatchNorm, ConvTranspose

__all__ = ["BatchNorm", "Conv", "ConvBatchNorm", "ConvTranspose"]
