"""Examples of convolutions on tensor cores, alone and joined with their neighbours."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn_conv._passes.activations import Activation
from jax_cudnn_conv._passes.conv import Epilogue
from jax_cudnn_conv._passes.gram_backward import GramBackward
from jax_cudnn_conv._passes.joined.bordered import ZEROS, Border, BorderedConv
from jax_cudnn_conv._passes.joined.prologue import PrologueDgrad, PrologueFprop, PrologueWgrad, SummingDgrad
from jax_cudnn_conv._passes.mend import Mend
from support.passes.base import LIFTED, Example, example_of, norm_arrays
from support.passes.depthwise import depthwise_with_prologue
from support.planning import make_problem


def summing_example(size, channels, name, dtype="bfloat16", **fields):
    conv, (y, w) = dense_example("dgrad", size, 1, (0, 0), channels, dtype=dtype)
    (x,) = conv.results(y, w)
    arrays = {name: (of.shape, of.dtype) for name, of in {"y": y, "w": w, "x": x, "residual": x}.items()}
    arrays["bias"] = x.shape[-1:], x.dtype
    return example_of(SummingDgrad, arrays, conv=conv, prologue_activation=Activation(name), **fields)


def gram_example(pixels, ins, outs):
    shapes = {"g": (2, pixels, outs), "x": (2, pixels, ins), "matrix": (outs + 2 * ins, ins)}
    arrays = {name: (shape, jnp.bfloat16) for name, shape in shapes.items()}
    return example_of(GramBackward, arrays | {"shift": ((ins,), "float32")})


def dense_example(op, size, kernel, padding, channels, epilogue=None, batch=3, **others):
    problem = make_problem(
        op, size, kernel, padding=padding, channels=channels, batch=batch, epilogue=epilogue, **others
    )
    return Example(problem.pass_, problem.operands)


def prologue_examples(fprop, **fields):
    conv, types = fprop
    x, y = types[0], conv.results(*types)[0]
    arrays = norm_arrays(
        x.shape, x.dtype, fields["per_sample"], 1, fields["prologue_activation"].operand_count
    )
    arrays |= {name: (of.shape, of.dtype) for name, of in (conv.named(types) | {"y": y}).items()}
    yield example_of(PrologueFprop, arrays, conv=conv, **fields)
    yield example_of(
        PrologueWgrad, arrays, conv=conv.bare("wgrad"), gives_bias=conv.epilogue.residual, **fields
    )
    skip = {"residual": not fields["normalises"]}
    yield example_of(
        PrologueDgrad, arrays | {"residual": arrays["x"]}, conv=conv.bare("dgrad"), **skip, **fields
    )


def _in_several_sheets():
    """A narrow layer's patches grow once every warpgroup has several. These end inside the last one."""
    for size, channels in ((61, 45), (16, 16)), ((29, 91), (32, 24)), ((2555,), (32, 32)):
        for normalises in (False, True):
            epilogue = Epilogue(bias=True, residual=not normalises, moments=normalises)
            fields = {"prologue_activation": Activation("leaky_relu", 0.5), "normalises": normalises}
            fprop = dense_example("fprop", size, 3, (1, 1), channels, epilogue, batch=44)
            yield from prologue_examples(fprop, per_sample=False, **fields)


def on_tensor_cores():
    for turn, channels in enumerate([(16, 96), (64, 256), (200, 40), (328, 520), (136, 144)]):
        activation = Activation(["silu", "relu", "identity"][turn % 3])
        epilogue = Epilogue(bias=turn < 4, scale=turn < 3, residual=turn % 2 == 1, activation=activation)
        yield dense_example("fprop", (13, 11), 1, (0, 0), channels, epilogue)
    windows = [
        ((56, 120), (1, 1), (64, 64)),
        ((9, 21), (0, 3), (32, 128)),
        ((5, 9, 17), (1, 1), (32, 32)),
        ((7, 24, 10), (1, 1), (64, 96)),
        ((300,), (1, 1), (16, 8)),
    ]
    for turn, (size, padding, channels) in enumerate(windows):
        epilogue = Epilogue(bias=turn > 2, residual=turn > 1, moments=turn % 2 == 1, per_sample=turn == 3)
        yield dense_example("fprop", size, 3, padding, channels, epilogue)
        yield dense_example("dgrad", size, 3, padding, channels[::-1], epilogue)
        yield dense_example("wgrad", size, 3, padding, channels)
        activation = Activation(["relu", "leaky_relu", "relu6", "identity", "relu"][turn], 0.5)
        fields = {"prologue_activation": activation, "normalises": turn % 4 > 0, "per_sample": turn == 2}
        yield from prologue_examples(dense_example("fprop", size, 3, padding, channels, epilogue), **fields)
    yield from _in_several_sheets()
    yield summing_example((13, 11), (256, 64), "relu", residual=True)
    yield summing_example((30, 7), (200, 328), "relu6", residual=True)
    yield summing_example((5, 5), (40, 16), "relu")
    yield summing_example((9, 17), (392, 96), "gelu", biased=True)
    yield from (
        gram_example(*sizes) for sizes in [(100, 16, 96), (257, 64, 256), (99, 136, 280), (300, 264, 1024)]
    )


def in_float32():
    """Each arrangement of a patch and of a tile."""
    layers = [
        ((37, 24), 3, (20, 36), {}),
        ((9, 9), 3, (128, 136), {"batch": 9}),
        ((5, 9, 17), 3, (32, 32), {}),
        ((700,), 7, (96, 64), {"dilation": 3}),
        ((14, 15), 3, (64, 160), {"stride": 2}),
    ]
    for turn, (size, kernel, channels, others) in enumerate(layers):
        epilogue = Epilogue(bias=True, residual=turn % 2 == 0, moments=turn < 3, per_sample=turn == 2)
        fprop = dense_example("fprop", size, kernel, (1, 1), channels, epilogue, dtype="float32", **others)
        yield fprop
        fields = {"prologue_activation": Activation("leaky_relu", 0.5), "normalises": turn < 3}
        yield from prologue_examples(fprop, per_sample=turn == 2, **fields)
    yield summing_example((9, 17), (392, 96), "gelu", "float32", biased=True)
    yield summing_example((30, 7), (200, 44), "relu", "float32", residual=True)
    yield from depthwise_with_prologue((3, 19, 21, 20), np.float32, 3, 1, Activation("relu6"), True)
    yield from depthwise_with_prologue((2, 17, 12, 16), np.float32, 5, 2, Activation("relu"), True)


def with_float32_weights(examples):
    """Every third of those with a half type and a window. The kernel of a stem rounds no weights."""
    found = [
        (pass_, types, named["w"])
        for pass_, types in examples
        if "w" in (named := pass_.named(types)) and pass_.name != "mend" and not 1 < named["w"].shape[-2] < 8
    ]
    windows = [
        (pass_, types, w) for pass_, types, w in found if w.dtype.itemsize == 2 and max(w.shape[:-2]) > 1
    ]
    for pass_, types, w in windows[::3]:
        yield Example(pass_, list((pass_.named(types) | {"w": w.update(dtype=np.float32)}).values()))


def with_borders(example, kinds):
    """`kinds` numbers each axis's border as `Border.kinds` does, or is None for zeros."""
    conv = example.pass_
    sizes = conv.geometry.input_size
    borders = tuple(ZEROS if kind is None else Border.kinds(size)[kind] for kind, size in zip(kinds, sizes))
    return Example(BorderedConv.of(conv, borders), example.types)


def bordered_examples():
    for turn, (size, kinds, channels, others) in enumerate(
        [
            ((21, 19), (0, 0), (16, 32), {"dtype": "float16", "dilation": 2, "padding": (2, 2)}),
            ((9, 10), (None, 0), (128, 136), {"dtype": "float32", "padding": (1, 1)}),
            ((5, 9, 17), (1, 2, 3), (32, 32), {"padding": (1, 2)}),
            ((300,), (1,), (40, 24), {"dtype": "float32", "stride": 2, "padding": (2, 0)}),
        ]
    ):
        for op in ("fprop", "wgrad"):
            yield with_borders(dense_example(op, size, 3, channels=channels, **others), kinds)
        fprop = with_borders(dense_example("fprop", size, 3, channels=channels, **others), kinds)
        fields = {"prologue_activation": LIFTED, "normalises": turn % 2 == 0, "per_sample": turn == 0}
        is_circular = set(kinds) <= {0, None}  # No other has a dgrad.
        yield from list(prologue_examples(fprop, **fields))[: 3 if is_circular else 2]


def mending_example(pass_, types):
    return Example(Mend.of(pass_), [*types, jax.eval_shape(pass_.twin, *types)[0]])
