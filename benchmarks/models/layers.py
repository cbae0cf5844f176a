"""The layer interface. Each method stands for one stock layer or function, as a user would call it."""

from abc import ABC, abstractmethod
from typing import Any

Tensor = Any  # A JAX array, a PyTorch tensor or just a shape.
CLASSES = 1000
NORM_GROUPS = 32


def padding_of(k: int, stride: int, dilation: int = 1) -> int:
    """It keeps the size. Windows that do not overlap need none."""
    return 0 if k == stride else dilation * (k // 2)


class Layers(ABC):
    """Every call makes or uses a new layer."""

    @abstractmethod
    def conv(
        self,
        x: Tensor,
        features: int,
        k: int,
        stride: int = 1,
        groups: int = 1,
        dilation: int = 1,
        bias: bool = True,
    ) -> Tensor: ...

    @abstractmethod
    def conv_transpose(self, x: Tensor, features: int, k: int, stride: int, bias: bool = True) -> Tensor: ...

    @abstractmethod
    def dense(self, x: Tensor, features: int) -> Tensor:
        """Along the channels."""

    @abstractmethod
    def norm(self, x: Tensor, kind: str) -> Tensor:
        """`kind` is batch, group, instance, layer or rms. The last two are along the channels."""

    @abstractmethod
    def activate(self, x: Tensor, name: str) -> Tensor: ...

    @abstractmethod
    def max_pool(self, x: Tensor, k: int, stride: int) -> Tensor: ...

    @abstractmethod
    def upsample(self, x: Tensor) -> Tensor:
        """To twice the size, by the nearest neighbour."""

    @abstractmethod
    def mean(self, x: Tensor) -> Tensor:
        """Over space, keeping the axes."""

    @abstractmethod
    def concatenate(self, a: Tensor, b: Tensor) -> Tensor: ...

    @abstractmethod
    def gain(self, x: Tensor) -> Tensor:
        """A learned factor for each channel."""

    def batch_norm(self, x: Tensor, activation: str | None, residual: Tensor = None) -> Tensor:
        """A model that is rewritten for this package has one layer for this."""
        y = self.norm(x, "batch")
        y = y if residual is None else y + residual
        return self.activate(y, activation) if activation else y

    def conv_norm(
        self,
        x: Tensor,
        features: int,
        k: int,
        stride: int = 1,
        groups: int = 1,
        activation: str | None = None,
        residual: Tensor = None,
    ) -> Tensor:
        """Or one for this."""
        return self.batch_norm(self.conv(x, features, k, stride, groups, bias=False), activation, residual)

    def classify(self, x: Tensor) -> Tensor:
        return self.dense(self.mean(x), CLASSES)
