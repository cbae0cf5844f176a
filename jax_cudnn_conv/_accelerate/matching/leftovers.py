"""Labels the work on large arrays that stays with XLA, each part with the reason, for `explain`."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

from ..._base import jax_internals
from ..._fusion import labels
from ..graphs.graph import Graph, Node, Users, Value, in_order
from ..graphs.reading import is_elementwise
from ..mixed.storage import interpolates
from .affine import is_per_channel
from .masks import why_no_mask

_MOST_STEPS = 12  # From a sum of squares to the root of a variance.
_ALWAYS_LARGE = 2**18  # Elements.
_LARGE_SHARE = 1 / 4  # Of the largest array.
_MOST_NAMES = 4

# They say little about a part that does anything else.
_INCIDENTAL = frozenset(
    """as_image broadcast_in_dim convert_element_type copy from_image name pvary reshape squeeze
    stop_gradient transpose""".split()  # noqa: SIM905
)
_MOVING = frozenset("concatenate dynamic_slice gather join pad rev slice split stack tile zero_pad".split())  # noqa: SIM905
_SUMS = ("sum", "reduce_sum")
_NAMES = {
    **dict.fromkeys(["as_image", "from_image"], "transpose"),
    "broadcast_in_dim": "broadcast",
    "convert_element_type": "cast",
    "dot_general": "resize",
    "join": "concatenate",
    "reduce_max": "maximum",
    "reduce_min": "minimum",
    "reduce_sum": "sum",
    "select_n": "where",
    "zero_pad": "pad",
}


def _joins_its_neighbours(node: Node) -> bool:
    """Whether XLA runs it in one kernel with others of this kind."""
    return is_elementwise(node) or node.op in (*_INCIDENTAL, *_MOVING, *_SUMS, "reduce_max", "reduce_min")


def _is_xlas_alone(node: Node) -> bool:
    """A program inside a node has labels of its own, and `explain` knows dense products without one."""
    if node.eqn is None or "pass_" in node.params or node.op in ("dot_general", "conv_general_dilated"):
        return interpolates(node)
    has_rules = node.op.startswith("custom_")
    return has_rules or node.op.startswith(("reduce", "scatter")) or not jax_internals.inner_jaxprs(node.eqn)


def _sums_squares(node: Node) -> bool:
    x = node.inputs[0]
    while x.op in ("convert_element_type", "from_image"):
        x = x.operand
    is_product = x.op == "mul" and len({v.shape for v in x.node.inputs}) == 1
    is_masked = x.op in ("mul", "select_n") and any(
        v.op in ("square", "integer_pow", "mul") for v in x.node.inputs
    )
    return x.op in ("square", "integer_pow") or is_product or is_masked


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
    is_sum = node.op in _SUMS and len(node.inputs[0].shape) > 2
    return "norm" if is_sum and _sums_squares(node) and _leads_to_a_root(node, users) else None


def _reason_for_layer(node: Node) -> str:
    """Of a norm or a pool. It has no refusal if no match came as far as it."""
    if node.op == "sum":
        return (
            node.refusal or why_no_mask(node) or "its sums do not give a scale and a shift of what they sum"
        )
    return node.refusal or "it is not between images of several pixels whose channels are known"


def _name(node: Node) -> str:
    return node.params["activation"].name if node.op == "activation" else _NAMES.get(node.op, node.op)


def _operations(part: Sequence[Node]) -> str:
    telling = [node for node in part if node.op not in _INCIDENTAL] or part
    names = list(dict.fromkeys(map(_name, telling)))
    return ", ".join(names[:_MOST_NAMES]) + (" and more" if len(names) > _MOST_NAMES else "")


class _Leftovers:
    def __init__(self, graph: Graph) -> None:
        self._users, self._nodes = graph.users(), graph.nodes()
        sizes = (value.size for node in self._nodes for value in node.outputs if not value.is_constant)
        self._least = min(_ALWAYS_LARGE, _LARGE_SHARE * max(sizes, default=0))

    def _works_on_a_large_array(self, node: Node) -> bool:
        values = (*node.inputs, *node.outputs)
        if node.makes_a_kernel:
            return any(value.size >= _ALWAYS_LARGE for value in values)
        return any(value.is_image or value.size >= self._least for value in values)

    def parts(self) -> list[list[Node]]:
        """The connected work of one layer, up to a residual sum. It includes a norm's small arithmetic."""
        neighbours: dict[Node, list[Node]] = {}
        for node in self._nodes:
            if _joins_its_neighbours(node):
                before = [value.node for value in node.inputs if value.node in neighbours]
                before = [earlier for earlier in before if _goes_on_into(earlier, node)]
                if before or self._works_on_a_large_array(node):
                    neighbours[node] = before
                    for earlier in before:
                        neighbours[earlier].append(node)
        first_of: dict[Node, Node] = {}
        parts = collections.defaultdict(list)
        for node in self._nodes:
            if node in neighbours and node not in first_of:
                first_of |= dict.fromkeys(in_order([node], neighbours.__getitem__), node)
            if node in neighbours or (_is_xlas_alone(node) and self._works_on_a_large_array(node)):
                parts[first_of.get(node, node)].append(node)
        return [part for part in parts.values() if self._is_worth_naming(part)]

    def _is_worth_naming(self, part: Sequence[Node]) -> bool:
        if all(node.makes_a_kernel for node in part):
            return any(node.op not in (*_INCIDENTAL, "rev") for node in part)
        return any(
            node.op not in ("copy", "name", "pvary", "reshape", "squeeze", "stop_gradient") for node in part
        )

    def describe(self, part: Sequence[Node]) -> tuple[str, str]:
        """What it is, and why it is left."""
        if all(node.makes_a_kernel for node in part):
            return "kernel arithmetic", "it makes a convolution's kernel, as weight norm does"
        for node in part:
            if kind := _kind(node, self._users):
                return kind, _reason_for_layer(node)
        large = list(filter(self._works_on_a_large_array, part))
        refusals = [node.refusal for node in large if node.refusal and node.op not in _SUMS]
        return _operations(large), refusals[-1] if refusals else self._reason(large)

    def why_alone(self, conv: Node) -> str:
        users = self._users[conv.outputs[0]]
        if any(value.op == "mask" for user in users for value in user.inputs):
            return "a masked norm follows it, and no epilogue takes a mask"
        return "its result has several uses" if len(users) > 1 else "no link that follows it can join it"

    def _reason(self, part: Sequence[Node]) -> str:
        """For work that no match has refused."""
        ops = {node.op for node in part} - _INCIDENTAL
        if any(op.startswith("custom_") for op in ops):
            return "nothing is fused inside a function with a derivative rule of its own"
        if not ops:
            return "the work on its two sides needs different types or layouts"
        if ops <= _MOVING:
            return "it copies an array, which the layer after it cannot read in place"
        if not all(is_elementwise(node) or node.op in (*_INCIDENTAL, *_MOVING) for node in part):
            return "we have no pass for it"
        results = [value for node in part for value in node.inputs if value.op in ("chain", "conv")]
        if not results:
            return "it follows no convolution or norm of ours, and XLA runs it in one pass"
        if not any(self._users[value] <= {*part} for value in results):
            return "its input has another use, so the chain before it ends there"
        return "the chain before it has no such link"


def _goes_on_into(earlier: Node, node: Node) -> bool:
    """A residual stream would make one part of a whole network, so its sums end one. So does a pool."""
    if earlier.op in ("reduce_max", "reduce_min") and earlier.outputs[0].is_image:
        return False
    sources = {_start_of_work(value) for value in earlier.inputs if not is_per_channel(value)}
    is_residual_sum = earlier.op == "add" and len(sources) == 2
    return earlier.origin.layer == node.origin.layer and not is_residual_sum


def _start_of_work(value: Value) -> Value:
    """Goes back over the elementwise functions of one array."""
    for _ in range(_MOST_STEPS):
        large = {x for x in value.node.inputs if x.shape == value.shape and not x.is_constant}
        if not is_elementwise(value.node) or len(large) != 1:
            break
        value = large.pop()
    return value


def _labelled(apply: Callable[..., Sequence[Any]], label: labels.Scope) -> Callable[..., Sequence[Any]]:
    def run(*operands: Any) -> Sequence[Any]:
        with label():
            return apply(*operands)

    return run


def label_leftovers(graph: Graph) -> None:
    leftovers = _Leftovers(graph)
    for part in leftovers.parts():
        label = labels.for_one_leftover(*leftovers.describe(part))
        for node in part:
            node.apply = _labelled(node.apply, label)
    for node in graph.nodes():
        if node.op == "conv":
            node.apply = _labelled(node.apply, labels.for_one_leftover("conv", leftovers.why_alone(node)))
