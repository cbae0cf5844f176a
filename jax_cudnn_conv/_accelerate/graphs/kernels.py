"""Finds the arithmetic that only makes a convolution's kernel, such as weight norm. It stays XLA's."""

from ..._passes.base import Axes
from ..._passes.conv import ConvPass
from .graph import Graph, Node, in_order


def _needs_but_for_kernels(node: Node) -> list[Node]:
    operands, pass_ = node.inputs, node.params.get("pass_")
    if isinstance(pass_, ConvPass):
        operands = [x for x, axes in zip(operands, pass_.operands().values()) if axes is not Axes.SHARED]
    return [value.node for value in operands]


def mark_kernel_arithmetic(graph: Graph) -> None:
    """A kernel may come from a network of its own, whose layers up to its last pass are not marked."""
    nodes = graph.nodes()
    roots = [graph.end, *(node for node in nodes if node.op == "jcc_pass" or node.has_effects)]
    for node in set(nodes).difference(in_order(roots, _needs_but_for_kernels)):
        node.makes_a_kernel = True
