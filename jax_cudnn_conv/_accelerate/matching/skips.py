"""Leads a skip connection through the chain that it goes around, which then adds its gradient."""

import dataclasses

from ..._fusion.strategies import norm_passes
from ..graphs.graph import Graph, Node, Users, Value
from .nodes import add_chain, read_chain


def handed_on(x: Value, later: set[Node], users: Users) -> Value | None:
    """A second value for x, which its later users get instead."""
    if not (takers := users[x] & later):
        return None
    again = x.alike()
    users[again] = takers
    for node in takers:
        node.inputs = [again if value is x else value for value in node.inputs]
    return again


def hand_on_skips(graph: Graph) -> None:
    """Around a norm, to one later layer. XLA adds a gradient that it makes itself for nothing."""
    users, nodes = graph.users(), graph.nodes()
    for position, node in enumerate(nodes):
        if node.op != "chain":
            continue
        chain, operands, outcome = read_chain(node)
        others = users[operands.inputs[0]] - {node}
        is_skip = [other.op for other in others] in (["chain"], ["conv"]) and others <= {*nodes[position:]}
        if is_skip and norm_passes.can_hand_on(chain, operands):
            again = handed_on(operands.x, others, users)
            add_chain(
                dataclasses.replace(chain, hands_on=True), operands, outcome._replace(x=again), node.origin
            )
