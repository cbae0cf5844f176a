"""Examples of the passes and kernels that only a forward pass uses, each with its operands' types."""

import jax
import numpy as np

from jax_cudnn_conv._passes.activations import Activation
from jax_cudnn_conv._passes.conv import Epilogue
from jax_cudnn_conv._passes.joined.forward_only import (
    GatedFprop,
    SqueezedFprop,
    WidenedDepthwise,
    WidePrologueFprop,
)
from jax_cudnn_conv._passes.parameters import CastKernels, SplitVector
from support.planning import make_problem


def _layer(size, kernel, channels, activation, scale=True, residual=False, **others):
    epilogue = Epilogue(
        bias=True, wide_bias=scale, scale=scale, residual=residual, activation=Activation(activation, 0.5)
    )
    others = {"padding": (kernel // 2,) * 2, "batch": 3} | others
    problem = make_problem("fprop", size, kernel, channels=channels, epilogue=epilogue, **others)
    return problem.pass_, problem.operands


def _squeezed(conv):
    return SqueezedFprop(conv=conv, options=conv.options)


def widened(size, channels, kernel, stride, activation, squeezes, padding=None, **others):
    first, of_first = _layer(size, 1, channels, activation, **others)
    wide, window = channels[1], {"stride": stride} | ({"padding": padding} if padding else {})
    second, (_, *of_second) = _layer(size, kernel, (wide, wide), activation, groups=wide, **window, **others)
    return WidenedDepthwise.of(first, _squeezed(second) if squeezes else second), [*of_first, *of_second]


def gated(size, channels, activation="identity", **others):
    conv, types = _layer(size, 1, channels, activation, **others)
    gate = jax.ShapeDtypeStruct((1, types[0].shape[0], channels[0]), np.float32)
    return GatedFprop(conv=conv, options=conv.options), [*types, gate]


def _gate_as_a_prologue(size, channels, **others):
    pass_, (*of_conv, gate) = gated(size, channels, **others)
    fields = {"prologue_activation": Activation(), "normalises": True, "per_sample": True}
    vectors = gate.update(shape=(3, *gate.shape[1:]))
    return WidePrologueFprop(conv=pass_.conv, options=pass_.options, **fields), [*of_conv, vectors]


def _parameters(options):
    shapes = [(3, 3, 5, 7), (1, 1, 130, 70), (3, 3, 1, 1000), (1, 1, 200), *[(1, 2, 3)] * 120]
    kernels = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    transposed = tuple(i % 4 != 2 for i in range(len(shapes)))
    yield CastKernels(dtype=np.dtype("bfloat16"), transposed=transposed, options=options), kernels
    yield SplitVector(sizes=(3, 5000, 64), options=options), [jax.ShapeDtypeStruct((5067,), np.float32)]


def forward_passes(options):
    yield widened((19, 30), (16, 96), 3, 2, "relu6", False, padding=(0, 1))
    yield widened((14, 14), (24, 144), 3, 1, "relu6", False)
    yield widened((9, 17), (40, 250), 5, 1, "relu", True, dtype="float16", scale=False)
    yield widened((13, 14), (112, 136), 5, 2, "leaky_relu", True)
    yield widened((7, 7), (192, 200), 5, 1, "relu", True, batch=5)
    yield widened((11, 16), (20, 72), 3, 2, "relu6", True, dtype="float32")
    yield widened((9, 8), (96, 100), 3, 1, "relu", False, dtype="float32")
    for stride, dtype in (1, "bfloat16"), (2, "float32"):
        conv, types = _layer((21, 18), 3, (36, 36), "silu", groups=36, stride=stride, dtype=dtype)
        yield _squeezed(conv), types
    yield gated((13, 11), (32, 16))
    yield gated((5, 3), (144, 24), "relu", residual=True, batch=7, dtype="float16", scale=False)
    yield gated((6, 9), (100, 40), residual=True, dtype="float32")
    yield gated((7, 7), (328, 112), residual=True)
    yield _layer((29, 31), 1, (96, 24), "identity", residual=True)
    yield _layer((7, 7), 3, (72, 40), "relu", batch=1)
    yield _layer((29, 31), 1, (64, 264), "relu", residual=True)
    yield _layer((50,), 5, (24, 16), "silu", stride=2, dilation=2, dtype="float16")
    yield gated((6, 9), (72, 24), residual=True, dtype="float32")
    yield _gate_as_a_prologue((14, 14), (240, 80), residual=True, dtype="float32")
    yield _gate_as_a_prologue((7, 9), (328, 112))
    yield _layer((21, 18), 3, (3, 32), "relu6", stride=2, dtype="float32")
    yield _layer((19, 23), 7, (3, 64), "relu", stride=2)
    yield _layer((9, 14), 3, (2, 40), "silu", residual=True, dilation=2, dtype="float32")
    yield _layer((77,), 5, (7, 8), "leaky_relu", padding=(0, 3), dtype="float16")
    yield from _parameters(options)
