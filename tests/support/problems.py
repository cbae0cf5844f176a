"""Calls of the public functions, described by their shapes, that check themselves against the reference."""

import contextlib
import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn_conv as jcc
from support import reference
from support.reference import f64, normal


class Expected(NamedTuple):
    """A result, with `reference.assert_close`'s `size` and `terms`."""

    value: np.ndarray
    size: np.ndarray
    terms: int = 1


def poisoned(function, *arguments):
    """Compiles `function`, and gives a way to run it in which an element that nobody writes is NaN."""
    shapes = jax.eval_shape(function, *arguments)
    donating = jax.jit(lambda _, *arguments: function(*arguments), donate_argnums=0, keep_unused=True)
    # On a CPU most of a test's time would go to LLVM's optimiser.
    options = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else None
    compiled = donating.lower(shapes, *arguments).compile(options)
    arguments = jax.device_put(arguments)

    def run():
        outputs = jax.tree.map(lambda like: jax.device_put(np.full(like.shape, np.nan, like.dtype)), shapes)
        # The allocator hands this block to the temporaries next, and all ones is NaN in every float type.
        scratch = np.full(compiled.memory_analysis().temp_size_in_bytes, 255, np.uint8)
        jax.device_put(scratch).block_until_ready().delete()
        return jax.device_get(compiled(outputs, *arguments))

    return run


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """Subclasses give `dtype`, `arrays`, `call`, `pre_activation`, `expected` and `native_routes`."""

    channels_first: bool = False
    residual: bool = False
    activation: str | None = None
    alpha: float | None = None
    implementation: str | None = None
    seed: int = 0

    tf32 = False

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def pick(self, *names):
        return {name: getattr(self, name) for name in names}

    def types(self):
        return jax.enable_x64() if self.dtype == "float64" else contextlib.nullcontext()

    def cotangent(self, arrays):
        """With a mean and a part along the output, as the terms that batch norm subtracts vanish without."""
        z = self.pre_activation(arrays)
        dy = normal(np.random.default_rng([self.seed, 1]), z.shape, self.dtype, 0.25 + 0.5 * np.tanh(z))
        return reference.away_from_kinks(dy, self.activation, z)

    def results(self, arrays, dy):
        y, backward, statistics = jax.vjp(self.call, arrays, has_aux=True)
        gradients = {f"d{name}": gradient for name, gradient in backward(dy)[0].items()}
        # Without a gradient to prepare for, a call may take another, more fused, path.
        return {"y": y, "y alone": self.call(arrays)[0], **statistics, **gradients}

    def compare(self, results, arrays, dy):
        expected = self.expected(arrays, dy)
        expected["y alone"] = expected["y"]
        assert results.keys() == expected.keys()
        types = {f"d{name}": array.dtype for name, array in arrays.items()}
        types |= dict.fromkeys(("mean", "var"), jnp.promote_types(self.dtype, "float32"))
        for name, (value, size, terms) in expected.items():
            assert results[name].dtype == types.get(name, self.dtype), name
            reference.assert_close(
                results[name], value, size=size, terms=terms, name=name,
                dtype=self.coarsest_type(name), tf32=self.tf32,
            )  # fmt: skip

    def coarsest_type(self, name):
        return self.dtype

    def check(self, **replaced):
        """Values, statistics and every gradient, from one compiled program. Keywords replace arrays."""
        arrays = self.arrays() | replaced
        dy = self.cotangent(arrays)
        with self.types():
            run = poisoned(self.results, arrays, dy)
            results = run()
            self.compare(results, arrays, dy)
            if self.implementation == "cuda":
                for name, again in run().items():
                    assert again.tobytes() == results[name].tobytes(), f"{name} does not repeat"
        return results

    def check_second_order(self):
        """A Hessian-vector product, against a central difference of the reference's gradients."""
        assert self.dtype != "float64"  # The difference itself is too coarse to judge float64.
        arrays, direction = self.arrays(), self.but(seed=self.seed + 1).arrays()
        dy = self.cotangent(arrays)

        def along_direction(arrays):
            results = self.results(arrays, dy)
            return sum(jnp.sum(results[f"d{name}"] * direction[name]) for name in arrays)

        product = jax.jit(jax.grad(along_direction))(arrays)
        step = 1e-6
        ahead, behind = (
            self.expected({name: f64(arrays[name]) + by * f64(direction[name]) for name in arrays}, dy)
            for by in (step, -step)
        )
        for name in arrays:
            value, size, terms = ahead[f"d{name}"]
            expected = (value - behind[f"d{name}"].value) / (2 * step)
            # The product rule gives a term of the gradient's size for each argument.
            size = len(arrays) * np.max(size) + np.abs(expected).max()
            reference.assert_close(
                product[name], expected, size=size, terms=terms, dtype=self.dtype, tf32=self.tf32, name=name
            )


@dataclasses.dataclass(frozen=True)
class Conv(Problem):
    sizes: tuple[int, ...] = (7, 6)
    window: tuple[int, ...] = (3, 3)
    channels: tuple[int, int] = (8, 16)
    dtype: str = "float32"
    _: dataclasses.KW_ONLY
    batch: int = 2
    strides: object = 1
    padding: object = 0
    dilation: object = 1
    groups: int = 1
    transposed: bool = False
    output_padding: object = 0
    output_shape: object = None
    bias: bool = False
    precision: str | None = None

    @property
    def tf32(self):
        return reference.uses_tf32(self.dtype, self.precision)

    @property
    def native_routes(self):
        depthwise = self.groups == self.channels[self.transposed] > 1 and self.dtype != "float64"
        return ("cudnn", "cuda") if depthwise else ("cudnn",)

    @property
    def geometry(self):
        return self.pick("strides", "padding", "dilation", "groups", "channels_first")

    @property
    def output_size(self):
        if not self.transposed:
            return {}
        return self.pick("output_padding" if self.output_shape is None else "output_shape")

    @property
    def fan_in(self):
        return math.prod(self.window) * self.channels[0] // self.groups

    @property
    def shapes(self):
        """Of `x` and of the kernel."""
        inputs, outputs = self.channels[::-1] if self.transposed else self.channels
        if self.channels_first:
            return (self.batch, self.channels[0], *self.sizes), (outputs, inputs // self.groups, *self.window)
        return (self.batch, *self.sizes, self.channels[0]), (*self.window, inputs // self.groups, outputs)

    def arrays(self):
        draw = functools.partial(normal, np.random.default_rng(self.seed), dtype=self.dtype)
        arrays = {
            "x": draw(self.shapes[0], deviation=4 if self.activation == "relu6" else 1),
            "kernel": draw(self.shapes[1], deviation=self.fan_in**-0.5),
        }
        if self.bias:
            arrays["bias"] = draw(self.channels[1])
        if self.residual:
            arrays["residual"] = draw(self.linear(arrays["x"], arrays["kernel"]).shape)
        return arrays

    def call(self, arrays):
        function = jcc.conv_transpose if self.transposed else jcc.conv
        settings = self.pick("activation", "alpha", "precision", "implementation")
        return function(**arrays, **self.geometry, **self.output_size, **settings), {}

    def linear(self, x, kernel):
        function = reference.conv_transpose if self.transposed else reference.conv
        return function(x, kernel, **self.geometry, **self.output_size)

    def adjoints(self, x, kernel, dy):
        if not self.transposed:
            dx = reference.conv_backward_data(dy, kernel, x.shape, **self.geometry)
            return dx, reference.conv_backward_filter(x, dy, kernel.shape, **self.geometry)
        dx = reference.conv(dy, kernel, **self.geometry)
        # An output padding of a stride or more has windows beyond the input's end.
        x_longer = np.pad(f64(x), [(0, windows - size) for windows, size in zip(dx.shape, x.shape)])
        dkernel = reference.conv_backward_filter(dy, x_longer, kernel.shape, **self.geometry)
        return dx[tuple(map(slice, x.shape))], dkernel

    def pre_activation(self, arrays):
        z = self.linear(arrays["x"], arrays["kernel"]) + f64(arrays.get("residual", 0))
        return z + reference.along_channels(arrays.get("bias", 0), z.ndim, self.channels_first)

    def linear_gradients(self, arrays, dz, dz_size):
        x, kernel = f64(arrays["x"]), f64(arrays["kernel"])
        values, squares = self.adjoints(x, kernel, dz), self.adjoints(x**2, kernel**2, dz_size**2)
        terms = math.prod(self.window) * self.channels[1] // self.groups, dz.size // self.channels[1]
        return dict(zip(("dx", "dkernel"), map(Expected, values, map(np.sqrt, squares), terms)))

    def expected(self, arrays, dy):
        z, dy = self.pre_activation(arrays), f64(dy)
        size = np.sqrt(self.pre_activation({name: f64(array) ** 2 for name, array in arrays.items()}))
        dz = dy * reference.slope(self.activation, z, self.alpha)
        expected = {"y": Expected(reference.activate(self.activation, z, self.alpha), size, self.fan_in)}
        if self.bias:
            total, squares = (reference.channel_sum(terms, self.channels_first) for terms in (dz, dy**2))
            expected["dbias"] = Expected(total, np.sqrt(squares), dz.size // self.channels[1])
        if self.residual:
            expected["dresidual"] = Expected(dz, np.abs(dy), self.fan_in)
        return expected | self.linear_gradients(arrays, dz, dy)
