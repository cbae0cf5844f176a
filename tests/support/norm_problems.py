"""Calls of `batch_norm` and `conv_batch_norm` that check themselves against the reference."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np

import jax_cudnn_conv as jcc
from support import reference
from support.problems import Conv, Expected, Problem
from support.reference import f64, normal


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormSettings:
    scale: bool = True
    bias: bool = True
    given: bool = False
    mask: tuple[int, ...] | None = None
    inplace: bool = False
    eps: float = 1e-5


@dataclasses.dataclass(frozen=True)
class Norm(NormSettings, Problem):
    """`shape` and `mask`, the mask's shape, are in the call's own layout."""

    shape: tuple[int, ...] = (4, 5, 3, 16)
    dtype: str = "float32"
    _: dataclasses.KW_ONLY
    parameter_dtype: str | None = None

    @property
    def channels(self):
        return self.shape[1 if self.channels_first else -1]

    @property
    def native_routes(self):
        plain = self.mask is None and not self.inplace
        return ("cudnn", "cuda") if plain and self.channels % 8 == 0 else ("cuda",)

    @property
    def settings(self):
        settings = self.pick("eps", "activation", "alpha", "channels_first")
        if self.mask is not None:
            settings["mask"] = np.arange(np.prod(self.mask, dtype=int)).reshape(self.mask) % 7 % 3 != 1
        return settings

    def arrays(self):
        rng, wide = np.random.default_rng(self.seed), jnp.promote_types(self.dtype, "float32")
        spread = 4 if self.activation == "relu6" else 1
        centres, deviations = rng.uniform(-1, 1, self.channels), rng.uniform(1, 2, self.channels)
        moments = (
            reference.along_channels(v, len(self.shape), self.channels_first) for v in (centres, deviations)
        )
        arrays = {"x": normal(rng, self.shape, self.dtype, *moments)}
        if self.scale:
            scale = spread * rng.uniform(0.5, 1, self.channels) * rng.choice([1, 1, -1], self.channels)
            arrays["scale"] = scale.astype(jnp.dtype(self.parameter_dtype or wide))
        if self.bias:
            arrays["bias"] = rng.uniform(-0.5, 0.5, self.channels).astype(
                jnp.dtype(self.parameter_dtype or wide)
            )
        if self.given:
            arrays["mean"], arrays["var"] = (centres / 2).astype(wide), (1 + deviations).astype(wide)
        if self.residual:
            arrays["residual"] = normal(rng, self.shape, self.dtype)
        return arrays

    def call(self, arrays):
        y, mean, var = jcc.batch_norm(**arrays, **self.settings, **self.pick("inplace", "implementation"))
        return y, {"mean": mean, "var": var}

    def reference(self, arrays):
        return reference.BatchNorm(**arrays, **self.settings)

    def pre_activation(self, arrays):
        return self.reference(arrays).z

    def coarsest_type(self, name):
        return jnp.promote_types(self.dtype, "float32") if name in ("mean", "var") else self.dtype

    def expected(self, arrays, dy):
        norm, dy = self.reference(arrays), f64(dy)
        rows = dy.size // self.channels
        # An error in the mean moves every normalised value, however small that is.
        normalised = 1 + np.abs(norm.normalised)
        sums = np.sqrt(norm.sum(dy**2)), np.sqrt(norm.sum((dy * normalised) ** 2))
        sizes = {
            "x": np.abs(dy * norm.spread(norm.gain)) + norm.spread(np.abs(norm.gain)) * normalised / 2,
            "residual": np.abs(dy),
            "bias": sums[0],
            "scale": sums[1],
            "mean": np.abs(norm.gain) * sums[0],
            "var": np.abs(norm.gain) * sums[1] / np.sqrt(norm.var + self.eps),
        }
        gradients = norm.gradients(dy)
        return {
            "y": Expected(norm.y, np.abs(norm.z), rows),
            "mean": Expected(norm.mean, np.sqrt(norm.var), rows),
            "var": Expected(norm.var, norm.var, rows),
            **{f"d{name}": Expected(gradients[name], sizes[name], rows) for name in arrays},
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvNorm(NormSettings, Conv):
    """A convolution whose `bias`, `residual` and `activation` belong to the norm that follows it."""

    @functools.cached_property
    def norm(self):
        shape = self.linear(*map(np.zeros, self.shapes)).shape
        shared = [field.name for field in dataclasses.fields(Norm) if hasattr(self, field.name)]
        return Norm(shape, **self.pick(*shared))

    @property
    def native_routes(self):
        return tuple(route for route in super().native_routes if route in self.norm.native_routes)

    def arrays(self):
        conv = Conv.arrays(self.but(bias=False, residual=False, activation=None, seed=self.seed + 100))
        # Parameters are kept wide, as a layer keeps them.
        conv["kernel"] = conv["kernel"].astype(jnp.promote_types(self.dtype, "float32"))
        return self.norm.arrays() | conv

    def call(self, arrays):
        settings = self.geometry | self.norm.settings | self.pick("inplace", "precision", "implementation")
        y, mean, var = jcc.conv_batch_norm(**arrays, **settings)
        return y, {"mean": mean, "var": var}

    def norm_arrays(self, arrays):
        others = {name: array for name, array in arrays.items() if name != "kernel"}
        return others | {"x": self.linear(arrays["x"], arrays["kernel"])}

    def pre_activation(self, arrays):
        return self.norm.pre_activation(self.norm_arrays(arrays))

    def expected(self, arrays, dy):
        expected = self.norm.expected(self.norm_arrays(arrays), dy)
        expected |= self.linear_gradients(arrays, expected["dx"].value, expected["dx"].size)
        # Every result has passed through both sums.
        return {name: each._replace(terms=each.terms + self.fan_in) for name, each in expected.items()}
