"""Labels the norms, pools and resizes that stay with XLA, each with the reason, for `explain`."""

from collections.abc import Callable, Sequence
from typing import Any

from ..._fusion import labels
from ..graphs.graph import Graph, Node, Users

_MOST_STEPS = 12  # From a sum of squares to the root of a variance.


def _sums_squares(node: Node) -> bool:
    x = node.inputs[0]
    while x.op in ("convert_element_type", "from_image"):
        x = x.operand
    return x.op in ("square", "integer_pow") or (x.op == "mul" and len({v.shape for v in x.node.inputs}) == 1)


def _leads_to_a_root(node: Node, users: Users) -> bool:
    reached = {node}
    for _ in range(_MOST_STEPS):
        values = (value for node in reached for value in node.outputs)
        reached = {user for value in values for user in users[value] if user.op not in ("chain", "conv")}
        if any(user.op in ("rsqrt", "sqrt", "pow") for user in reached):
            return True
    return False


def _kind(node: Node, users: Users) -> str | None:
    if node.op in ("reduce_window_max", "reduce_window_sum") and node.inputs[0].op != "broadcast_in_dim":
        return "pool"
    if node.op == "resize" or (node.op == "dot_general" and node.refusal):
        return "resize"
    is_sum = node.op in ("sum", "channel_sum", "reduce_sum") and len(node.inputs[0].shape) > 2
    return "norm" if is_sum and _sums_squares(node) and _leads_to_a_root(node, users) else None


def _reason(node: Node) -> str:
    """A node has no refusal if no match came as far as it."""
    if node.op == "sum":
        return node.refusal or "its sums do not give a scale and a shift of what they sum"
    return node.refusal or "it is not between images of several pixels whose channels are known"


def _labelled(apply: Callable[..., Sequence[Any]], what: str, reason: str) -> Callable[..., Sequence[Any]]:
    def run(*operands: Any) -> Sequence[Any]:
        with labels.left_to_xla(what, reason):
            return apply(*operands)

    return run


def label_leftovers(graph: Graph) -> None:
    users = graph.users()
    for node in graph.nodes():
        if kind := _kind(node, users):
            node.apply = _labelled(node.apply, kind, _reason(node))
