"""Sums and moments across devices, each with one collective."""

from collections.abc import Hashable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


class Peers(NamedTuple):
    """The devices (or vmap members) that share a batch: an axis or several, perhaps in groups."""

    axis_name: Hashable
    groups: tuple[tuple[int, ...], ...] | None = None

    def _rows(self, value: Array) -> Array:
        """Each peer's value, stacked.

        A psum of one-hot rows, unlike all_gather, is typed as invariant and, unlike a psum with
        axis_index_groups, has a gradient under shard_map.
        """
        size, index = lax.axis_size(self.axis_name), lax.axis_index(self.axis_name)
        member = np.arange(size).reshape(size, *[1] * value.ndim)
        rows = lax.psum(jnp.where(member == index, value, 0), self.axis_name)
        if self.groups is None:
            return rows
        if sorted(i for group in self.groups for i in group) != list(range(size)):
            raise ValueError(
                f"axis_index_groups must hold each index of axis {self.axis_name!r}, 0 to {size - 1}, once; "
                f"got {self.groups}"
            )
        together = np.zeros((size, size), bool)
        for group in self.groups:
            together[np.ix_(group, group)] = True
        return jnp.where(jnp.asarray(together)[index].reshape(member.shape), rows, 0)

    def sum(self, value: Array) -> Array:
        return lax.psum(value, self.axis_name) if self.groups is None else self._rows(value).sum(0)

    def merge_moments(self, moments: Array) -> Array:
        """Weights rows of count, mean and variance by count, without ever squaring a mean."""
        counts, means, variances = jnp.moveaxis(self._rows(moments), 1, 0)
        count = counts.sum(0)
        weights = counts / jnp.maximum(count, 1)
        mean = (weights * means).sum(0)
        return jnp.stack([count, mean, (weights * (variances + jnp.square(means - mean))).sum(0)])
