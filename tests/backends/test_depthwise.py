"""Depthwise convolution, which has kernels of its own. Forced onto them, every result must also repeat."""

import itertools

import jax
import numpy as np
import pytest
from support.planning import make_problem, random_operands
from support.problems import Conv
from support.programs import on_cpu
from support.routes import over_routes

from jax_cudnn_conv._backends.table import BACKENDS
from jax_cudnn_conv._passes.conv import Epilogue
from jax_cudnn_conv._rewrites.bands import Bands
from jax_cudnn_conv._tuning import choice


def depthwise(sizes, window, channels, dtype="float32", multiplier=1, **others):
    pair = (channels, channels * multiplier)
    return Conv(
        sizes, window, pair[:: -1 if others.get("transposed") else 1], dtype, groups=channels, **others
    )


def widths_by_strides():
    """Every width at strides 1 and 2 and one more, in a rotation of types, channel counts and paddings."""
    types = itertools.cycle(["bfloat16", "float32", "float16", "float32"])
    channels = itertools.cycle([8, 5, 12, 32, 6, 4, 40])
    paddings = itertools.cycle(["SAME", 0, 1, "SAME_LOWER", (0, (3, 1))])
    return {
        f"width-{width}-stride-{stride}": depthwise(
            (6, width + 14), (min(width, 3), width), next(channels), next(types),
            strides=(min(stride, 2), stride), padding=next(paddings),
        )
        for width in (*range(1, 10), 31)
        for stride in (1, 2, 3 + width % 2)
    }  # fmt: skip


def sliding_windows():
    """Each window in each type, in a rotation of sizes, paddings and epilogues."""
    sizes = itertools.cycle([(9, 19), (23, 8), (7, 7), (12, 33)])
    paddings = itertools.cycle(
        ["SAME", 0, ((3, 0), (2, 5)), ((-1, 8), (9, -2)), 1, "SAME_LOWER", ((2, 2), (-1, 3))]
    )
    epilogues = itertools.cycle(
        [{}, {"bias": True}, {"bias": True, "activation": "silu"}, {"activation": "relu6"}]
    )
    windows = (3, 1), (5, 1), (7, 1), (3, 2), (5, 2)
    return {
        f"{size}x{size}-stride-{stride}-{dtype}": depthwise(
            next(sizes), (size, size), channels, dtype,
            strides=stride, padding=next(paddings), **next(epilogues),
        )
        for size, stride in windows
        for dtype, channels in (("bfloat16", 6), ("float16", 144), ("float32", 34))
    }  # fmt: skip


GEOMETRIES = {
    "dilation": depthwise((11, 13), (3, 3), 8, "bfloat16", dilation=(2, 3), padding="SAME"),
    "stride-with-dilation": depthwise((13, 14), (3, 3), 8, strides=2, dilation=2, padding=2),
    "stride-with-coprime-dilation": depthwise(
        (13, 17), (2, 4), 7, strides=(2, 3), dilation=(3, 2), padding=1
    ),
    "negative-padding": depthwise((9, 12), (3, 3), 8, "float16", padding=((-2, 1), (-1, -3))),
    "negative-padding-strided": depthwise((9, 14), (3, 3), 3, strides=2, padding=((1, -2), (-3, 1))),
    "padding-beyond-the-kernel": depthwise((3, 4), (3, 3), 8, padding=((5, 4), (7, 9))),
    "padding-beyond-the-kernel-strided": depthwise((3, 4), (2, 3), 4, "float16", strides=2, padding=6),
    "one-position": depthwise((1, 1), (3, 3), 16, "bfloat16", padding=1, batch=1),
    "two-channels-first": depthwise((7, 6), (3, 3), 2, padding=1, channels_first=True),
    "multiplier-2": depthwise((7, 6), (3, 3), 8, "bfloat16", 2, padding=1),
    "multiplier-3-strided": depthwise((7, 9), (3, 5), 5, "float32", 3, strides=2, padding=2),
    "1d": depthwise((67,), (4,), 16, "bfloat16", padding=[(3, 0)]),
    "1d-dilated": depthwise((40,), (3,), 6, dilation=8, padding=8),
    "3d": depthwise((5, 6, 7), (3, 3, 3), 8, "bfloat16", padding=1),
    "3d-strided": depthwise((7, 5, 8), (3, 2, 5), 6, "float16", strides=(2, 1, 2), padding="SAME"),
    "3d-dilated-first": depthwise(
        (7, 5, 4), (2, 3, 1), 4, dilation=(3, 2, 1), padding=1, channels_first=True
    ),
    "float64": depthwise((7, 6), (3, 3), 4, "float64", padding=1),
    "transposed": depthwise((5, 6), (4, 4), 8, "bfloat16", strides=2, padding=1, transposed=True),
    "transposed-sliding": depthwise((5, 6), (5, 5), 8, strides=2, padding=1, bias=True, transposed=True),
    "transposed-1d": depthwise((9,), (7,), 5, strides=3, output_padding=2, transposed=True),
    "transposed-3d": depthwise(
        (3, 4, 3), (2, 3, 3), 4, "float16", strides=2, padding="SAME", transposed=True
    ),
    "transposed-multiplier": depthwise((5, 4), (3, 3), 4, "float32", 2, dilation=2, transposed=True),
}

# The sizes that networks use, and those that need more than one block.
TILINGS = {
    "3x3": depthwise((9, 19), (3, 3), 32, "float16", padding=1),
    "3x3-strided": depthwise((9, 35), (3, 3), 32, "bfloat16", strides=2, padding=1),
    "5x5": depthwise((9, 11), (5, 5), 24, "bfloat16", padding=2),
    "5x5-strided": depthwise((9, 12), (5, 5), 16, "float16", strides=2, padding="SAME"),
    "7x7": depthwise((7, 7), (7, 7), 96, "float16", padding=3),
    "tall": depthwise((20, 3), (9, 1), 8, strides=(3, 1)),
    "many-channels": depthwise((4, 5), (3, 3), 1028, "bfloat16", padding=1),
    "many-odd-channels": depthwise((4, 5), (3, 3), 515, "float16", strides=2, padding=1),
    "many-blocks": depthwise((57, 55), (3, 3), 36, "float16", padding=1, batch=5),
    "many-blocks-strided": depthwise(
        (57, 55), (3, 3), 16, strides=2, padding=1, batch=7, precision="highest"
    ),
    "1d-wide-first": depthwise((45,), (31,), 12, "float16", padding="SAME", channels_first=True),
}

EPILOGUES = {
    "bias": depthwise((7, 9), (7, 7), 12, "bfloat16", padding=3, bias=True),
    "relu": depthwise((7, 9), (3, 3), 8, "float16", bias=True, residual=True, activation="relu"),
    "relu6": depthwise((7, 9), (3, 3), 5, strides=2, bias=True, activation="relu6"),
    "leaky-relu": depthwise((15,), (5,), 4, "float16", 2, bias=True, activation="leaky_relu", alpha=0.2),
    "elu": depthwise((7, 9), (3, 3), 7, residual=True, activation="elu", alpha=0.5),
    "silu": depthwise((7, 9), (5, 5), 16, "bfloat16", padding=2, bias=True, activation="silu"),
    "gelu": depthwise((4, 5, 3), (3, 3, 3), 4, padding=1, activation="gelu", precision="highest"),
    "transposed": depthwise(
        (4, 5), (2, 2), 8, strides=3, bias=True, residual=True, activation="relu", transposed=True
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", widths_by_strides())
def test_the_kernels_at_each_width_and_stride(name):
    widths_by_strides()[name].but(implementation="cuda").check()


@pytest.mark.gpu
@pytest.mark.parametrize("name", sliding_windows())
def test_the_sliding_kernels(name):
    sliding_windows()[name].but(implementation="cuda").check()


@pytest.mark.parametrize(
    ("change", "slides"),
    [
        ({}, True),
        ({"kernel": 5, "stride": 2}, True),
        ({"kernel": 7, "stride": 2}, False),
        ({"dilation": 2}, False),
        ({"size": (20,)}, False),
        ({"channels": (7, 7), "groups": 7}, False),
        ({"epilogue": Epilogue(residual=True)}, False),
    ],
)
def test_only_plain_square_windows_slide(change, slides):
    problem = make_problem(**{"op": "fprop", "size": (20, 20), "kernel": 3, "groups": 8} | change)
    assert ("sliding" in BACKENDS["cuda"].configurations(problem.pass_, problem.operands)) == slides


@over_routes("depthwise", GEOMETRIES, on_gpu=TILINGS)
def test_depthwise(problem):
    problem.check()


@over_routes("depthwise-epilogue", {}, on_gpu=EPILOGUES)
def test_depthwise_with_bias_residual_and_activation(problem):
    problem.check()


@pytest.mark.parametrize(
    ("kernel", "batch", "timed"), [(31, 32, True), (31, 256, True), (9, 1, False), (7, 32, False)]
)
def test_only_a_large_window_with_much_work_is_timed(kernel, batch, timed):
    padding = (kernel // 2,) * 2
    problem = make_problem(
        "fprop", (32, 32), kernel, padding=padding, channels=(384, 384), groups=384, batch=batch
    )
    assert bool(choice.candidates_of(problem).stages()) == timed


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["fprop", "dgrad", "wgrad"])
@pytest.mark.parametrize("width", [14, 32, 56])
def test_every_way_to_run_a_large_window_agrees(op, width):
    problem = make_problem(op, (20, width), 13, padding=(6, 6), channels=(24, 24), groups=24, batch=3)
    candidates = choice.candidates_of(problem)
    plans = [candidates.built(plan) for heat in candidates._depthwise_heats() for plan in heat.plans()[:1]]
    assert any(plan.form == (Bands(),) for plan in filter(None, plans))
    operands = [v.astype(problem.dtype) for v in random_operands(problem)]
    (want,) = on_cpu(problem.pass_.cpu_twin, *(v.astype(np.float32) for v in operands))
    for plan in filter(None, plans):
        (got,) = jax.jit(plan.runner(problem))(*operands)
        assert np.abs(np.asarray(got, np.float32) - want).max() <= 2**-7 * np.abs(want).max(), plan
