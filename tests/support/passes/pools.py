"""Examples of pools and resampling."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn_conv._passes.activations import Activation
from jax_cudnn_conv._passes.base import accumulator_type
from jax_cudnn_conv._passes.box_sum import BoxSum
from jax_cudnn_conv._passes.geometry import Axis, Geometry
from jax_cudnn_conv._passes.joined.measured_box_sum import MeasuredBoxSum
from jax_cudnn_conv._passes.norm import Statistics
from jax_cudnn_conv._passes.pool import MaxPool, SumPool
from jax_cudnn_conv._passes.resample import Resample, Taps
from jax_cudnn_conv._passes.shared_max_pool import SharedMaxPool, SharedMaxPoolBackward
from support.passes.base import OPTIONS, Example, example_of, norm_arrays


def _boxes(shape, dtype, padding, per_sample):
    fields = {"geometry": Geometry.of([Axis(size, 2, 1, padding) for size in shape[1:-1]]), "dtype": dtype}
    arrays = {"x": (shape, accumulator_type(dtype)), "bias": (shape[-1:], dtype)}
    biased = example_of(BoxSum, arrays, biased=True, **fields)
    yield biased
    statistics = Statistics(per_sample=per_sample, options=OPTIONS)
    yield example_of(MeasuredBoxSum, arrays, box=biased.pass_, statistics=statistics)
    yield example_of(BoxSum, {"x": (shape, dtype)}, gives_remainder=True, **fields)


def pool_examples(shape, dtype, per_sample, activation):
    geometry = Geometry.of([Axis(size, 3, 2, 1, 1) for size in shape[1:-1]])
    pooled = (shape[0], *geometry.output_size, shape[-1])
    arrays = norm_arrays(shape, dtype, per_sample, 1) | {"dy": (pooled, dtype), "winners": (pooled, "uint8")}
    yield example_of(MaxPool, arrays, geometry=geometry)
    yield example_of(MaxPool, arrays | {"bias": (shape[-1:], dtype)}, geometry=geometry, biased=True)
    if activation.name in ("relu", "relu6"):  # The others round differently, and so break ties differently.
        fields = {"normalises": True, "per_sample": per_sample, "activation": activation}
        yield example_of(MaxPool, arrays, geometry=geometry, **fields)
    yield example_of(lambda options: MaxPool(geometry=geometry, options=options).backward(), arrays)
    yield from _boxes(shape, np.dtype(dtype), int(per_sample), per_sample)
    for transposed in (False, True):
        fields = {"scale": 0.5, "divides_by_count": per_sample, "transposed": transposed}
        yield example_of(SumPool, arrays, geometry=geometry, **fields)


def resamplings(shape, dtype):
    """Doubling, circular padding, and wide windows that leave outputs empty. Each with its adjoint."""

    def tent(size, factor):
        places = (np.arange(size * factor + 3) + 0.5) / factor - 0.5
        return Taps.of_matrix(np.maximum(0, 1 - np.abs(places - np.arange(size)[:, None])))

    sizes = shape[1:-1]
    for axes in (
        [tent(size, 2) for size in sizes],
        [Taps.copying(size, np.arange(-2, size + 3) % size) for size in sizes],
        [*map(Taps.identity, sizes[:-1]), tent(sizes[-1], 4)],
    ):
        pass_, x = Resample(axes=tuple(axes), options=OPTIONS), jax.ShapeDtypeStruct(shape, dtype)
        yield Example(pass_, [x])
        yield Example(pass_.adjoint(), [jax.ShapeDtypeStruct(pass_.results(x)[0].shape, dtype)])


def shared_max_pools():
    for shape, window, dtype in [
        ((3, 10, 6, 24), (2, 2), jnp.bfloat16),
        ((2, 33, 3), (3,), np.float32),
        ((2, 6, 4, 2, 36), (2, 2, 2), np.float32),
    ]:
        geometry = Geometry.of([Axis(size, taps, taps) for size, taps in zip(shape[1:], window)])
        pooled = (shape[0], *geometry.output_size, shape[-1])
        arrays = norm_arrays(shape, dtype, False, 1) | {"dy": (pooled, dtype), "winners": (pooled, "uint8")}
        yield example_of(SharedMaxPool, arrays, geometry=geometry)
        yield example_of(
            SharedMaxPool, arrays, geometry=geometry, normalises=True, activation=Activation("relu")
        )
        yield example_of(SharedMaxPoolBackward, arrays, geometry=geometry)
