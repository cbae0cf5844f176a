"""Flax NNX layers. `Conv`, `ConvTranspose` and `BatchNorm` replace Flax's by a change of import."""

from ._layers.nnx import BatchNorm, Conv, ConvBatchNorm, ConvTranspose

__all__ = ["BatchNorm", "Conv", "ConvBatchNorm", "ConvTranspose"]
