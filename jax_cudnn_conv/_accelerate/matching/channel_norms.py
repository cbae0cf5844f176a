"""Finds the norms over each pixel's channels, such as layer and RMS norm, and gives each one node.

A norm is any function of one pixel and a few vectors that sums squares. It keeps the model's own arithmetic.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from ..._base.options import current_options
from ..._fusion import labels
from ..._fusion.channel_norm import ChannelNormLayer
from ..._passes.activations import IDENTITY
from ..._passes.base import FLOAT_TYPES, accumulator_type
from ..._passes.channel_norm import ACCESS_BYTES, MOST_PIXEL_BYTES, ChannelNorm
from ..._passes.pool import MaxPool
from ..._passes.scalar import terms
from ..._passes.scalar.pixel_program import make_pixel_program
from ..._passes.scalar.reading import Unreadable
from ..graphs.graph import Graph, Node, Origin, Users, Value
from ..graphs.pixel_regions import PixelRegion, PixelRegions, is_vector
from ..graphs.reading import is_elementwise
from ..graphs.regions import passes_a_gradient
from ..graphs.windows import ONLY_CONVOLUTIONS

# Each takes registers.
_MOST_VECTORS, _MOST_SUMS = 3, 3
_MOST_STEPS_TO_A_SUM = 6  # From the norm's input.


class _Refused(Exception):
    """Its argument is the reason, for `explain`."""


class _Norm(NamedTuple):
    x: Value
    vectors: list[Value]
    term: terms.Term  # Up to the activation.
    links: list[str]

    def after_bias(self, x: Value, bias: Value) -> "_Norm":
        own, *vectors, added = terms.inputs(len(self.vectors) + 2)
        term = terms.substitute(self.term, [terms.Term("add", (own, added)), *vectors])
        return _Norm(x, [*self.vectors, bias], term, ["bias", *self.links])


def _is_widened(value: Value) -> bool:
    if value.op != "convert_element_type" or value.operand.dtype not in FLOAT_TYPES:
        return False
    return value.dtype != value.operand.dtype and value.dtype == accumulator_type(value.operand.dtype)


def _is_square(term: terms.Term) -> bool:
    if term.op == "mul":
        return term.operands[0] == term.operands[1]
    is_second_power = term.op == "pow" and term.operands[1] == terms.constant(2)
    return is_second_power or term.op == "square" or (term.op, term.setting) == ("integer_pow", 2)


def _possible_inputs(total: Node) -> Iterator[Value]:
    """The images of which the sum's operand is an elementwise function, the nearest first."""
    x = total.inputs[0]
    for _ in range(_MOST_STEPS_TO_A_SUM):
        if x.dtype in FLOAT_TYPES:
            yield x
        images = {value for value in x.node.inputs if value.is_image and value.shape == x.shape}
        if not is_elementwise(x.node) or len(images) != 1:
            return
        (x,) = images


def _before_widening(x: Value) -> Value:
    """XLA never stores a widened copy, and we would."""
    return x.operand if _is_widened(x) and x.operand.is_image else x


def _split_off_bias(x: Value, users: Users) -> tuple[Value, Value] | None:
    """Only one that follows a layer directly. Any other may be the shift of another norm."""
    if x.op == "add":
        for z, bias in (x.node.inputs, x.node.inputs[::-1]):
            earlier = _before_widening(z)
            if z.is_image and is_vector(bias) and not is_elementwise(earlier.node):
                return earlier, bias
    pool = x.node.params["chain"].pool if x.op == "pool" else None
    # A bias commutes with the maximum of any window that holds a pixel.
    if not isinstance(pool, MaxPool) or any(axis.has_empty_window for axis in pool.geometry.axes):
        return None
    found = x.operand.op == "add" and users[x.operand] == {x.node} and _split_off_bias(x.operand, users)
    if not found or found[0].dtype != x.dtype:
        return None
    pooled = x.alike()
    dataclasses.replace(x.node, inputs=[found[0]], outputs=[pooled])
    return pooled, found[1]


def _with_what_precedes(norm: _Norm, region: PixelRegion, users: Users) -> _Norm:
    x = _before_widening(region.x)
    inside = {*region.nodes, *([] if x is region.x else [region.x.node])}
    is_only_for_the_norm = users[x] | users[region.x] <= inside
    if is_only_for_the_norm and len(norm.vectors) < _MOST_VECTORS and (found := _split_off_bias(x, users)):
        return norm.after_bias(*found)
    return norm._replace(x=x)


def _check_channels(channels: int, *images: Value) -> None:
    pixel_bytes = channels * max(image.dtype.itemsize for image in images)
    if pixel_bytes % ACCESS_BYTES:
        raise _Refused(f"its channels do not fill a multiple of {ACCESS_BYTES} bytes")
    if pixel_bytes > MOST_PIXEL_BYTES:
        raise _Refused(f"its channels fill over {MOST_PIXEL_BYTES} bytes")


def _replace(region: PixelRegion, groups: int, users: Users, total: Node) -> None:
    """Raises `_Refused` or `Unreadable`, and then changes nothing."""
    y, options, wide = region.y, current_options(), accumulator_type(region.x.dtype)
    if options.implementation == "cudnn":
        raise _Refused(ONLY_CONVOLUTIONS)
    if accumulator_type(y.dtype) != wide:
        raise Unreadable
    last = y.operand if y.op == "convert_element_type" else y
    activation = last.node.params["activation"] if last.op == "activation" else IDENTITY
    term = region.read()[last.operand if activation else y]
    summed = [part.operands[0] for part in terms.parts(term) if part.op == "sum"]
    if not any(map(_is_square, summed)):
        raise _Refused("it sums no squares")
    if len(region.vectors) > _MOST_VECTORS or len(summed) > _MOST_SUMS:
        raise _Refused(f"it has over {_MOST_VECTORS} parameters or {_MOST_SUMS} sums")
    links = ["layer norm" if len(summed) > 1 else "RMS norm", *([activation.name] if activation else [])]
    norm = _with_what_precedes(_Norm(region.x, region.vectors, term, links), region, users)
    _check_channels(y.shape[-1] // groups, norm.x, y)
    formula = make_pixel_program(norm.term, len(norm.vectors), wide)
    pass_ = ChannelNorm(formula=formula, activation=activation, groups=groups, dtype=y.dtype, options=options)
    origin = dataclasses.replace(total.origin, position=y.node.origin.position)
    add_channel_norm(ChannelNormLayer(pass_, ", ".join(norm.links)), [norm.x, *norm.vectors], [y], origin)


def add_channel_norm(
    layer: ChannelNormLayer, inputs: list[Value], outputs: list[Value], origin: Origin
) -> None:
    """The node becomes that of the outputs."""
    Node("channel norm", inputs, outputs, layer, origin, {"layer": layer})


def _replace_around(total: Node, regions: PixelRegions) -> None:
    """The longest norm that holds this sum. If there is none, the shortest attempt gives the reason."""
    groups = total.params["result_layout"].image[-1]
    total.refusal = "it needs more than one pixel's channels, numbers and a parameter for each channel"
    for x in _possible_inputs(total):
        for region in regions.starting_at(x, groups):
            if total not in region.nodes or _is_widened(region.y):
                continue
            # A norm gives x back, and not only its sums.
            if not passes_a_gradient(x, region.y, region.nodes):
                continue
            try:
                if not regions.is_closed(region):
                    raise _Refused(labels.ANOTHER_USE)
                _replace(region, groups, regions.users, total)
            except _Refused as refusal:
                total.refusal = str(refusal)
            except Unreadable:
                total.refusal = "it holds a cast or an operation that our kernels cannot carry"
            else:
                regions.taken.update(region.nodes)
                return


def replace_channel_norms(graph: Graph) -> None:
    regions = PixelRegions(graph)
    for node in graph.nodes():
        if node.op == "channel_sum" and node not in regions.taken:
            _replace_around(node, regions)
