"""Keeps the casts of float32 kernels from taking a launch each.

Our kernels for windows round their weights as they load them. cuDNN and TMA cannot, so the other layers'
kernels are cast together.
"""

import collections
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from ..._base.options import current_options
from ..._fusion.chain import Prologue
from ..._fusion.forward_only import Layer
from ..._fusion.layer_before import loaded_type
from ..._passes.base import is_half
from ..._primitive.parameters import LEAST_LAYERS, Kernels, KernelUse, joins_launches
from ..._tuning import dispatch, outlook
from ..graphs.graph import Graph, Node, Origin, Value
from .forward_only import layer_of

# The cast of a larger kernel outlasts its launch. All casts are in memory at once, which limits their total.
_MOST_WEIGHTS, _MOST_WEIGHTS_TOGETHER = 2**22, 2**26


def _is_plain_fprop(layer: Layer) -> bool:
    """Whether its passes take the kernel as it is, and no part of it or other form."""
    chain, operands = layer
    return (
        bool(chain.conv and chain.conv.op == "fprop" and len(operands.inputs) == 1) and not chain.upsampling
    )


def _is_for_own_kernels(layer: Layer) -> bool:
    (chain, operands), conv = layer, layer.chain.conv
    assert conv and operands.kernel is not None
    loads_itself = isinstance(chain.prologue, Prologue) and not chain.prologue.is_stored
    is_depthwise = operands.kernel.shape[-2:] == (1, conv.geometry.groups)
    x = loaded_type(conv, operands)
    return loads_itself or is_depthwise or outlook.favours_own_kernels(conv, x, operands.kernel)


def _use_in(layer: Layer) -> KernelUse:
    if not (layer.chain.conv and _is_plain_fprop(layer)):
        return KernelUse(False)
    as_stored = layer.chain.conv.geometry.is_product or _is_for_own_kernels(layer)
    if not layer.is_one_pass:
        return KernelUse(as_stored)
    pass_, types = layer.as_types()
    return KernelUse(as_stored, None if dispatch.why_no_plan(pass_, types) else (pass_, tuple(types)))


def _is_cast_parameter(kernel: Value) -> bool:
    """XLA joins the cast of anything else with the arithmetic before it."""
    if kernel.op != "convert_element_type" or kernel.operand.op != "input":
        return False
    is_plain_cast = kernel.node.params.get("sharding") is None
    is_narrowed = kernel.operand.dtype == np.float32 and is_half(kernel.dtype)
    return is_plain_cast and is_narrowed and kernel.size > 0


def _rounds_its_kernel(layer: Layer) -> bool:
    conv, kernel = layer.chain.conv, cast(Value, layer.operands.kernel)
    # A 1x1 layer may run as a product, or as a Gram layer that computes with its kernel.
    if not (conv and conv.geometry.taps > 1 and _is_plain_fprop(layer) and _is_cast_parameter(kernel)):
        return False
    if kernel.operand.aval.sharding.mesh.size > 1:  # Devices would gather twice the bytes.
        return False
    x = loaded_type(conv, layer.operands)
    return _is_for_own_kernels(layer) and outlook.rounds_as_it_loads(conv, x, kernel.operand)


def leave_casts_to_layers(graph: Graph) -> None:
    for node in graph.nodes():
        if (layer := layer_of(node)) and _rounds_its_kernel(layer):
            kernel: Any = layer.operands.kernel
            node.inputs = [kernel.operand if value is kernel else value for value in node.inputs]


def _cast_kernels(graph: Graph) -> Iterator[tuple[Value, KernelUse]]:
    for node in graph.nodes():
        if node.op == "forward only":
            yield from (item for item in node.params["kernels"].items() if _is_cast_parameter(item[0]))
        elif (layer := layer_of(node)) and layer.chain.conv:
            kernel: Any = layer.operands.kernel
            if _is_cast_parameter(kernel):
                yield kernel, _use_in(layer)


def cast_kernels_together(graph: Graph) -> None:
    uses = dict(_cast_kernels(graph)) if joins_launches(current_options()) else {}
    by_type, total = collections.defaultdict(list), 0
    for kernel in sorted((kernel for kernel in uses if any(uses[kernel])), key=lambda kernel: kernel.size):
        if kernel.size <= _MOST_WEIGHTS and (total := total + kernel.size) <= _MOST_WEIGHTS_TOGETHER:
            by_type[kernel.dtype].append(kernel)
    for dtype, kernels in by_type.items():
        if len(kernels) >= LEAST_LAYERS:
            casts = Kernels(
                current_options(), len(kernels), np.dtype(dtype), tuple(uses[kernel] for kernel in kernels)
            )
            Node("prepare", [kernel.operand for kernel in kernels], kernels, casts, Origin())
