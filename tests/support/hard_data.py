"""float32 data that strains float16's range, and the comparison of a result's error with TF32's."""

import numpy as np

from support import reference


def _along(rng, array, axis, decades=20):
    """Factors that make neighbours along an axis so many decades apart."""
    shape = [1] * array.ndim
    shape[axis] = array.shape[axis]
    return 10.0 ** (decades * ((np.arange(shape[axis]) + rng.integers(2)) % 2 - 0.5)).reshape(shape)


def _planted(rng, array, values):
    array = array.copy()
    for value in values:
        # Corners, since a tap at the border leaves some pixels out.
        array[tuple(rng.choice([0, size - 1, rng.integers(size)]) for size in array.shape)] = value
    return array


def _apart(axis):
    return lambda rng, x, w, dy, _: (x * _along(rng, x, axis), w, dy * _along(rng, dy, axis))


def _channels_that_the_kernel_evens_out(rng, x, w, dy, _):
    factors = _along(rng, w, -2)
    return x * np.resize(factors, x.shape[-1]), w / factors, dy


def _filled(channels):
    def fill(rng, x, w, dy, geometry):
        """The loss masks every output that reads the fill value."""
        is_filled = np.zeros(x.shape, bool)
        is_filled[..., : max(1, x.shape[-2] // 5), channels] = True
        reads_fill = reference.conv(is_filled, np.ones(w.shape), **geometry).any(-1, keepdims=True)
        return np.where(is_filled, 1e30, x), w, np.where(reads_fill, 0, dy)

    return fill


def _heavy_tails(rng, *arrays):
    return [array * np.exp(4 * rng.standard_normal(array.shape)) for array in arrays[:3]]


def _fading(rng, x, w, dy, _):
    """Positive data and weights, whose rounding errors do not cancel."""
    x, dy = (np.abs(v) * np.logspace(10, -15, v.shape[-2])[:, None] for v in (x, dy))
    return x, np.abs(w), dy


def _nearly_dead(rng, x, w, dy, _):
    """Most sums are zeros, and a value that is tiny by chance lies among the rest."""
    x, dy = (array * (rng.random(array.shape[:-1]) < 0.02)[..., None] for array in (x, dy))
    return _planted(rng, x, [1e-9]), w, _planted(rng, dy, [1e-9])


# Each changes normal x, w and dy.
KINDS = {
    "normal": lambda rng, x, w, dy, _: (x, w, dy),
    "sparse": lambda rng, x, w, dy, _: (
        np.maximum(x, 0),
        w,
        dy * (rng.random(dy.shape[:-1]) < 0.1)[..., None],
    ),
    "nearly dead": _nearly_dead,
    "heavy tails": _heavy_tails,
    "tiny inputs": lambda rng, x, w, dy, _: (x * 1e-30, w, dy * 1e30),
    "huge inputs": lambda rng, x, w, dy, _: (x * 1e30, w, dy * 1e-30),
    "tiny weights": lambda rng, x, w, dy, _: (x * 1e15, w * 1e-30, dy * 1e15),
    "huge weights": lambda rng, x, w, dy, _: (x * 1e-15, w * 1e30, dy * 1e-15),
    "samples apart": _apart(0),
    "rows apart": _apart(1),
    "channels apart": _apart(-1),
    "channels evened out": _channels_that_the_kernel_evens_out,
    "fading": _fading,
    "fill value": _filled(slice(None)),
    "fill value in one channel": _filled(1),
    "not finite inputs": lambda rng, x, w, dy, _: (_planted(rng, x, [np.nan, np.inf, -np.inf]), w, dy),
    "not finite gradients": lambda rng, x, w, dy, _: (x, w, _planted(rng, dy, [np.nan, np.inf])),
}


def draw(kind, rng, x_shape, kernel_shape, geometry):
    x, w = rng.standard_normal(x_shape), 0.1 * rng.standard_normal(kernel_shape)
    dy = rng.standard_normal(reference.conv(x, w, **geometry).shape)
    return [array.astype(np.float32) for array in KINDS[kind](rng, x, w, dy, geometry)]


def _in_tf32(array):
    rounded = ((array.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)
    return np.where(np.isfinite(array), rounded, array)


def passes(x, w, dy, geometry):
    with np.errstate(invalid="ignore"):
        return (
            reference.conv(x, w, **geometry),
            reference.conv_backward_data(dy, w, x.shape, **geometry),
            reference.conv_backward_filter(x, dy, w.shape, **geometry),
        )


def _assert_lines(name, got, exact, in_tf32, axis):
    """Along an axis, the error is at most twice TF32's. A few terms may happen to round well in TF32."""

    def size(array):
        return np.linalg.norm(np.where(np.isfinite(exact), array, 0), axis=axis)

    with np.errstate(invalid="ignore"):
        error, allowed = size(got - exact), 2 * np.maximum(size(in_tf32 - exact), 2.0**-14 * size(exact))
    worst = np.unravel_index(np.argmax(error / np.maximum(allowed, 1e-300)), error.shape)
    assert (error <= allowed).all(), f"{name} at {worst}: off by {error[worst]}, over {allowed[worst]}"


def assert_as_accurate_as_tf32(results, x, w, dy, geometry, kind=""):
    """Of fprop, dgrad and wgrad: at each pixel, and for each tap and channel of the kernel's gradient."""
    expected, in_tf32 = passes(x, w, dy, geometry), passes(*map(_in_tf32, (x, w, dy)), geometry)
    for name, got, exact, rival in zip(
        ("y", "dx", "dw"), map(reference.f64, results), expected, in_tf32, strict=True
    ):
        if name == "dw":  # Whether the padding's zeros are multiplied with dy is left open.
            exact = np.where(np.isfinite(dy).all(tuple(range(dy.ndim - 1))) | ~np.isnan(got), exact, np.nan)
        special = ~(np.isfinite(exact) & np.isfinite(got))
        np.testing.assert_array_equal(got[special], exact[special], err_msg=f"{kind}: {name}")
        for axis in (-1, -2) if name == "dw" else (-1,):
            _assert_lines(f"{kind}: {name}", got, exact, rival, axis)
