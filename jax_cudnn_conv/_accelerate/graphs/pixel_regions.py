"""Finds the parts of a graph that are a function of each pixel of one image, with sums over its channels."""

import dataclasses
import heapq
from collections.abc import Iterator

from ..._passes.base import FLOAT_TYPES, accumulator_type
from ..._passes.scalar import terms
from ..._passes.scalar.reading import Reader
from . import numbers
from .graph import Graph, Node, Value, in_order
from .images import view
from .layout import Layout
from .reading import is_elementwise
from .regions import term_of_node

_LONGEST = 80  # Nodes.


def is_vector(value: Value) -> bool:
    """Of an operand of elementwise work on an image: whether it is the same for every pixel and sample."""
    return value.dtype in FLOAT_TYPES and set(value.shape[:-1]) <= {1}


@dataclasses.dataclass(frozen=True)
class PixelRegion:
    x: Value
    y: Value
    nodes: list[Node]  # In order.

    @property
    def vectors(self) -> list[Value]:
        known = {self.x, *(node.outputs[0] for node in self.nodes)}
        others = (value for node in self.nodes for value in node.inputs if value not in known)
        return [value for value in dict.fromkeys(others) if numbers.scalar(value) is None]

    def read(self) -> dict[Value, terms.Term]:
        """Each value's term, whose inputs are x and the vectors. Raises `Unreadable`."""
        reader = Reader((self.x.dtype, self.y.dtype, accumulator_type(self.x.dtype)))
        arguments = [self.x, *self.vectors]
        known = dict(zip(arguments, terms.inputs(len(arguments))))
        for node in self.nodes:
            if is_elementwise(node):
                known[node.outputs[0]] = term_of_node(node, known, reader)
            else:
                operand = known[node.inputs[0]]
                known[node.outputs[0]] = (
                    terms.Term("sum", (operand,)) if node.op == "channel_sum" else operand
                )
        return known


class _Growth:
    """The values that follow from x pixel by pixel."""

    def __init__(self, x: Value, groups: int) -> None:
        self._x, self._aligned = x, Layout.channels_last((*x.shape[:-1], groups))
        self.images = {x}
        # They have one value for each pixel and group. The model may arrange those in any way.
        self.statistics: dict[Value, Layout] = {}

    def __contains__(self, value: Value) -> bool:
        return value in self.images or value in self.statistics

    def take(self, node: Node) -> bool:
        if self._gives_an_image(node):
            self.images.add(node.outputs[0])
        elif layout := self._statistic_layout(node):
            self.statistics[node.outputs[0]] = layout
        else:
            return False
        return True

    def _gives_an_image(self, node: Node) -> bool:
        if not (is_elementwise(node) and node.outputs[0].is_image and node.outputs[0].shape == self._x.shape):
            return False
        return all(
            value in self.images
            or self.statistics.get(value) == self._aligned
            or (value not in self and (is_vector(value) or numbers.scalar(value) is not None))
            for value in node.inputs
        )

    def _statistic_layout(self, node: Node) -> Layout | None:
        if node.op == "channel_sum":
            layout = node.params["result_layout"]
            return layout if node.inputs[0] in self.images and layout.image == self._aligned.image else None
        layouts = {self.statistics.get(value) for value in node.inputs if numbers.scalar(value) is None}
        if len(layouts) != 1 or not (layout := layouts.pop()):
            return None
        if node.op == "as_image":
            return self._aligned if self._is_spread_back(layout, node.params["layout"]) else None
        if steps := view(node):
            return steps[0](layout)
        return layout if is_elementwise(node) and node.outputs[0].shape == layout.shape else None

    def _is_spread_back(self, statistic: Layout, image: Layout) -> bool:
        """Whether broadcasting gives each pixel its own statistic."""
        axes = [axis for axis, size in enumerate(statistic.shape) if size == 1]
        expected = image.summed_over_channels(axes) if image.image == self._x.shape else None
        return expected is not None and expected.reshaped(statistic.shape) == statistic.reshaped(
            statistic.shape
        )


class PixelRegions:
    def __init__(self, graph: Graph) -> None:
        self.users, self._nodes = graph.users(), graph.nodes()
        self._positions = {node: position for position, node in enumerate(self._nodes)}
        self.taken: set[Node] = set()

    def starting_at(self, x: Value, groups: int) -> Iterator[PixelRegion]:
        """Those that end in an image, the longest first. Their inner values may have other uses."""
        growth, nodes = _Growth(x, groups), list[Node]()
        seen = set(self.users[x])
        pending = sorted(self._positions[user] for user in seen)
        while pending and len(nodes) < _LONGEST:
            node = self._nodes[heapq.heappop(pending)]
            if node not in self.taken and growth.take(node):
                nodes.append(node)
                for user in self.users[node.outputs[0]] - seen:
                    seen.add(user)
                    heapq.heappush(pending, self._positions[user])
        for last in reversed(nodes):
            if (y := last.outputs[0]) in growth.images:
                needed = in_order([last], lambda n: [v.node for v in n.inputs if v in growth and v is not x])
                yield PixelRegion(x, y, needed)

    def is_closed(self, region: PixelRegion) -> bool:
        """Whether nothing outside uses its values, but for y."""
        inside = set(region.nodes)
        return all(self.users[node.outputs[0]] <= inside for node in region.nodes[:-1])
