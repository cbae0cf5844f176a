"""The expected values of every operation, in NumPy float64, and the comparison against them.

Nothing here calls the package or `lax`. Arguments have the meanings of the public functions'.
"""

import jax
import jax.numpy as jnp
import numpy as np

KINKS = {"relu": (0,), "relu6": (0, 6), "leaky_relu": (0,), "elu": (0,)}
ACTIVATIONS = (None, "identity", "relu", "relu6", "leaky_relu", "elu", "silu", "gelu")
TF32_EPS = 2.0**-10


def f64(array):
    return np.asarray(array).astype(np.float64)


def normal(rng, shape, dtype="float32", mean=0.0, deviation=1.0):
    """Random data already rounded to `dtype`, so that both sides start from the same numbers."""
    return np.asarray(mean + deviation * rng.standard_normal(shape)).astype(jnp.dtype(dtype))


def per_dimension(value, rank):
    return tuple(value) if isinstance(value, tuple | list) else (value,) * rank


def padding_pairs(padding, sizes, window, strides, dilation):
    if not isinstance(padding, str):
        return [per_dimension(pair, 2) for pair in per_dimension(padding, len(sizes))]
    if padding.upper() == "VALID":
        return [(0, 0)] * len(sizes)
    totals = [
        max((-(-size // stride) - 1) * stride + step * (width - 1) + 1 - size, 0)
        for size, width, stride, step in zip(sizes, window, strides, dilation)
    ]
    before = [total // 2 if padding.upper() == "SAME" else total - total // 2 for total in totals]
    return [(first, total - first) for first, total in zip(before, totals)]


class _Windows:
    """Which input position each kernel tap joins to which output position, and the layouts around that."""

    def __init__(
        self, input_shape, kernel_shape, strides=1, padding=0, dilation=1, groups=1, channels_first=False
    ):
        rank = len(kernel_shape) - 2
        self.groups, self.channels_first = groups, channels_first
        self.sizes = input_shape[2:] if channels_first else input_shape[1:-1]
        self.window = kernel_shape[2:] if channels_first else kernel_shape[:-2]
        self.strides, self.dilation = per_dimension(strides, rank), per_dimension(dilation, rank)
        self.padding = padding_pairs(padding, self.sizes, self.window, self.strides, self.dilation)
        self.output_sizes = tuple(
            (size + sum(pair) - step * (width - 1) - 1) // stride + 1
            for size, pair, step, width, stride in zip(
                self.sizes, self.padding, self.dilation, self.window, self.strides
            )
        )

    def __iter__(self):
        for tap in np.ndindex(*self.window):
            inputs, outputs = [], []
            for axis, offset in enumerate(tap):
                read = np.arange(self.output_sizes[axis]) * self.strides[axis]
                read += offset * self.dilation[axis] - self.padding[axis][0]
                inside = (read >= 0) & (read < self.sizes[axis])
                inputs.append(read[inside])
                outputs.append(np.flatnonzero(inside))
            yield tap, (slice(None), *np.ix_(*inputs)), (slice(None), *np.ix_(*outputs))

    def split(self, array):
        """As `(N, *spatial, groups, channels of a group)`."""
        array = np.moveaxis(f64(array), 1, -1) if self.channels_first else f64(array)
        return array.reshape(*array.shape[:-1], self.groups, array.shape[-1] // self.groups)

    def join(self, array):
        array = array.reshape(*array.shape[:-2], array.shape[-2] * array.shape[-1])
        return np.moveaxis(array, -1, 1) if self.channels_first else array

    def split_kernel(self, kernel):
        """As `(*K, inputs of a group, groups, outputs of a group)`."""
        kernel = np.moveaxis(f64(kernel), (0, 1), (-1, -2)) if self.channels_first else f64(kernel)
        return kernel.reshape(*kernel.shape[:-1], self.groups, -1)

    def join_kernel(self, kernel):
        kernel = kernel.reshape(*kernel.shape[:-2], -1)
        return np.moveaxis(kernel, (-1, -2), (0, 1)) if self.channels_first else kernel


def conv(x, kernel, **geometry):
    windows = _Windows(np.shape(x), np.shape(kernel), **geometry)
    x, kernel = windows.split(x), windows.split_kernel(kernel)
    y = np.zeros((len(x), *windows.output_sizes, *kernel.shape[-2:]))
    for tap, inputs, outputs in windows:
        y[outputs] += np.einsum("...gi,igo->...go", x[inputs], kernel[tap])
    return windows.join(y)


def conv_backward_data(dy, kernel, input_shape, **geometry):
    windows = _Windows(input_shape, np.shape(kernel), **geometry)
    dy, kernel = windows.split(dy), windows.split_kernel(kernel)
    dx = np.zeros((len(dy), *windows.sizes, windows.groups, kernel.shape[-3]))
    for tap, inputs, outputs in windows:
        dx[inputs] += np.einsum("...go,igo->...gi", dy[outputs], kernel[tap])
    return windows.join(dx)


def conv_backward_filter(x, dy, kernel_shape, **geometry):
    windows = _Windows(np.shape(x), kernel_shape, **geometry)
    x, dy = windows.split(x), windows.split(dy)
    gradient = windows.split_kernel(np.zeros(kernel_shape))
    summed = "ndhw"[: x.ndim - 2]
    for tap, inputs, outputs in windows:
        gradient[tap] = np.einsum(f"{summed}gi,{summed}go->igo", x[inputs], dy[outputs])
    return windows.join_kernel(gradient)


def conv_transpose(x, kernel, *, output_padding=0, output_shape=None, **geometry):
    first, groups, rank = geometry.get("channels_first"), geometry.get("groups", 1), np.ndim(kernel) - 2
    sizes, window = (x.shape[2:], kernel.shape[2:]) if first else (x.shape[1:-1], kernel.shape[:-2])
    strides, dilation = (per_dimension(geometry.get(name, 1), rank) for name in ("strides", "dilation"))
    padding = geometry.get("padding", 0)
    if output_shape is None and str(padding).upper().startswith("SAME"):
        output_shape = np.multiply(sizes, strides)
    elif output_shape is None:
        cropped = np.sum(padding_pairs(padding, sizes, window, strides, dilation), axis=1)
        reach = np.subtract(sizes, 1) * strides + np.subtract(window, 1) * dilation + 1
        output_shape = reach - cropped + output_padding
    channels = groups * kernel.shape[1 if first else -2]
    shape = (len(x), channels, *output_shape) if first else (len(x), *output_shape, channels)
    # An output padding below the dilation but not the stride adds windows that no input feeds.
    windows = _Windows(shape, kernel.shape, **geometry)
    extra = [(0, count - size) for count, size in zip(windows.output_sizes, sizes)]
    x = np.pad(f64(x), [(0, 0), (0, 0), *extra] if first else [(0, 0), *extra, (0, 0)])
    return conv_backward_data(x, kernel, shape, **geometry)


def _value_and_slope(activation, z, alpha):
    if activation in (None, "identity"):
        return z, np.ones_like(z)
    if activation == "relu":
        return np.maximum(z, 0), 1.0 * (z > 0)
    if activation == "relu6":
        return np.clip(z, 0, 6), 1.0 * ((z > 0) & (z < 6))
    if activation == "leaky_relu":
        gain = np.where(z >= 0, 1.0, 0.01 if alpha is None else alpha)
        return gain * z, gain
    if activation == "elu":
        alpha, negative = 1.0 if alpha is None else alpha, np.minimum(z, 0)
        return np.where(z > 0, z, alpha * np.expm1(negative)), np.where(z > 0, 1.0, alpha * np.exp(negative))
    if activation == "silu":
        gate = (1 + np.tanh(z / 2)) / 2
        return z * gate, gate * (1 + z * (1 - gate))
    assert activation == "gelu"  # The tanh form, which is jax.nn.gelu's default.
    root, cubic = np.sqrt(2 / np.pi), 0.044715
    tanh = np.tanh(root * (z + cubic * z**3))
    return z * (1 + tanh) / 2, (1 + tanh + z * (1 - tanh**2) * root * (1 + 3 * cubic * z**2)) / 2


def activate(activation, z, alpha=None):
    return _value_and_slope(activation, f64(z), alpha)[0]


def slope(activation, z, alpha=None):
    return _value_and_slope(activation, f64(z), alpha)[1]


def away_from_kinks(dy, activation, z, margin=0.1):
    """`dy`, zero wherever rounding could move the pre-activation `z` onto the other slope."""
    for kink in KINKS.get(activation, ()):
        dy = np.where(np.abs(z - kink) < margin * (1 + kink), np.zeros_like(dy), dy)
    return dy


def along_channels(vector, rank, channels_first=False):
    return f64(vector).reshape(-1, *(1,) * (rank - 2)) if channels_first else f64(vector)


def channel_sum(array, channels_first=False):
    channel_axis = 1 if channels_first else array.ndim - 1
    return f64(array).sum(tuple(axis for axis in range(array.ndim) if axis != channel_axis))


class BatchNorm:
    """`y = activation(z)`, `z = scale * normalised + bias + residual`, with `mean`, `var` and `gradients`."""

    def __init__(
        self, x, scale=None, bias=None, *, mean=None, var=None, eps=1e-5, residual=None,
        activation=None, alpha=None, mask=None, channels_first=False,
    ):  # fmt: skip
        x = f64(x)
        self.sum = lambda array: channel_sum(array, channels_first)
        self.spread = lambda vector: along_channels(vector, x.ndim, channels_first)
        self.training = mean is None
        counted = np.broadcast_to(True if mask is None else mask, x.shape)
        self.share = counted / self.spread(np.maximum(self.sum(counted), 1))
        self.mean = self.sum(self.share * x) if self.training else f64(mean)
        centred = x - self.spread(self.mean)
        self.var = self.sum(self.share * centred**2) if self.training else f64(var)
        self.normalised = centred / self.spread(np.sqrt(self.var + eps))
        self.gain = (1.0 if scale is None else f64(scale)) / np.sqrt(self.var + eps)
        self.eps = eps
        self.z = centred * self.spread(self.gain)
        if bias is not None:
            self.z = self.z + self.spread(bias)
        if residual is not None:
            self.z = self.z + f64(residual)
        self.y, self.slope = _value_and_slope(activation, self.z, alpha)

    def gradients(self, dy):
        """By argument name; `mean` and `var` only where they were given."""
        dz = f64(dy) * self.slope
        dbias, dscale = self.sum(dz), self.sum(dz * self.normalised)
        gradients = {"scale": dscale, "bias": dbias, "residual": dz}
        if self.training:
            dz = dz - self.share * (self.spread(dbias) + self.normalised * self.spread(dscale))
        else:
            gradients["mean"] = -self.gain * dbias
            gradients["var"] = -self.gain * dscale / (2 * np.sqrt(self.var + self.eps))
        return {"x": dz * self.spread(self.gain), **gradients}


def uses_tf32(dtype, precision=None):
    return jnp.dtype(dtype) == np.float32 and precision != "highest" and jax.default_backend() == "gpu"


def tolerance(dtype, terms=1, tf32=False):
    """Four roundings to `dtype` (or to TF32), and a random walk of `terms` roundings in the accumulator."""
    stored = TF32_EPS if tf32 else float(jnp.finfo(dtype).eps)
    accumulated = float(np.finfo(np.float64 if jnp.dtype(dtype) == np.float64 else np.float32).eps)
    return 2 * stored + accumulated * (8 + 2 * np.sqrt(terms))


def assert_close(actual, expected, *, terms=1, size=None, dtype=None, tf32=False, name=""):
    """`|actual - expected| <= tolerance * (|expected| + size)`, with non-finite values in the same places.

    `terms` is the length of the sum behind an element, and `size` the root of the sum of those terms'
    squares, which cancellation does not shrink; it defaults to the largest expected magnitude. `dtype` is
    the coarsest type on the way, by default `actual`'s. For a float32 convolution pass `tf32=uses_tf32(...)`.
    """
    relative = tolerance(actual.dtype if dtype is None else dtype, terms, tf32)
    actual, expected = f64(actual), f64(expected)
    assert actual.shape == expected.shape, f"{name}: shape {actual.shape}, expected {expected.shape}"
    if size is None:
        size = np.max(np.abs(expected), where=np.isfinite(expected), initial=0)
    np.testing.assert_allclose(actual, expected, rtol=relative, atol=relative * np.max(size), err_msg=name)
