"""Moves a norm or an activation that feeds nothing but a convolution into that convolution's chain."""

import dataclasses
from typing import Any, NamedTuple

from ..._base.options import Options
from ..._fusion.chain import Prologue
from ..._fusion.strategies import gram, prologue
from ..._passes.activations import IDENTITY
from ..graphs.graph import Graph, Node, Value, in_order
from .nodes import add_chain, read_chain

Users = dict[Value, set[Node]]


class _Found(NamedTuple):
    prologue: Prologue
    x: Value  # What it applies to.
    parameters: Any = None
    measured: Value | None = None
    moments: Value | None = None


def _like(value: Value) -> Value:
    return Value(value.shape, value.dtype, is_image=value.is_image)


def _reaches_a_layer(value: Value, users: Users) -> bool:
    after = in_order(users[value], lambda node: [user for output in node.outputs for user in users[output]])
    return any(node.op in ("chain", "conv") for node in after)


def _cut_from_chain(y: Value, options: Options, users: Users) -> _Found | None:
    """Ends the chain that makes y before its norm and activation."""
    chain, operands, outcome = read_chain(y.node)
    if chain.gate or chain.pool or chain.options != options or outcome.parts != [y]:
        return None
    if not (chain.norm or chain.activation) or chain.activation.name not in prologue.ACTIVATIONS:
        return None
    if chain.norm:
        is_gram = len(operands.inputs) == 1 and gram.takes(chain, operands)
        # The moments will come from the later chain, so no layer may wait for them.
        if operands.residual or is_gram or not outcome.moments or _reaches_a_layer(outcome.moments, users):
            return None
    found = _Found(Prologue(chain.norm, chain.activation), _like(y), operands.norm, moments=outcome.moments)
    if not chain.conv:
        return found._replace(x=operands.x)
    measured = _like(outcome.moments) if chain.norm else None
    add_chain(
        dataclasses.replace(chain, norm=None, activation=IDENTITY, measures=chain.norm),
        operands._replace(norm=None),
        outcome._replace(parts=[found.x], moments=None, measured=measured),
        y.node.origin,
    )
    return found._replace(measured=measured)


def _lone_activation(y: Value, users: Users) -> _Found | None:
    x, activation = y.operand, y.node.params["activation"]
    # XLA applies it for nothing to a result of its own that it need not store.
    is_stored = x.op in ("chain", "conv") or len(users[x]) > 1
    takes = is_stored and x.dtype == y.dtype and activation.name in prologue.ACTIVATIONS
    return _Found(Prologue(None, activation), x) if takes else None


def _handed_on(x: Value, later: set[Node], users: Users) -> Value | None:
    """A second value for x, which its later users get instead."""
    if not (takers := users[x] & later):
        return None
    again = _like(x)
    users[again] = takers
    for node in takers:
        node.inputs = [again if value is x else value for value in node.inputs]
    return again


def add_prologues(graph: Graph) -> None:
    users, nodes = graph.users(), graph.nodes()
    for position, node in enumerate(nodes):
        if node.op not in ("chain", "conv"):
            continue
        chain, operands, outcome = read_chain(node)
        y = operands.inputs[0]
        is_private = users[y] == {node} and node.inputs.count(y) == 1
        if not (is_private and y.op in ("chain", "activation") and prologue.pays_off(chain, operands)):
            continue
        if not (
            found := _cut_from_chain(y, chain.options, users)
            if y.op == "chain"
            else _lone_activation(y, users)
        ):
            continue
        again = None if found.prologue.norm else _handed_on(found.x, set(nodes[position + 1 : -1]), users)
        add_chain(
            dataclasses.replace(chain, prologue=dataclasses.replace(found.prologue, hands_on=bool(again))),
            operands._replace(inputs=[found.x], prologue=found.parameters, measured=found.measured),
            outcome._replace(prologue_moments=found.moments, x=again),
            node.origin,
        )
