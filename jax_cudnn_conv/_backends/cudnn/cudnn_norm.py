"""cuDNN's batch-norm graphs."""

import dataclasses
import math
from typing import Any

from jax import Array

from ..._base.errors import UnsupportedError
from ..._passes.activations import IDENTITY
from ..._passes.base import Pass
from ..._passes.whole_norm import WholeForward, WholeInference
from .. import native
from ..protocol import Route
from . import cudnn_graph
from .cudnn_graph import GraphWriter, Step


def _graph(pass_: Pass, operands: Any) -> str:
    def dims(array: Any) -> tuple[int, ...]:
        *outer, channels = array.shape
        return (math.prod(outer[:1]), math.prod(outer[1:]), 1, channels)

    notes = ["nondeterministic"] * pass_.options.deterministic
    writer = GraphWriter(operands[0].dtype, notes, pass_.options.blocked_engines)
    inputs = [writer.input(dims(operand), operand.dtype) for operand in operands]
    outputs = [writer.buffer(dims(result), result.dtype) for result in pass_.results(*operands)]
    if isinstance(pass_, WholeInference):  # cuDNN's own node for this finds no engine.
        operations = zip(("subtract", "multiply", "multiply", "add"), inputs[1:])
        writer.chain(inputs[0], [(op, [vector], []) for op, vector in operations], outputs[0])
        return str(writer)
    if not isinstance(pass_, WholeForward):
        writer.node(pass_.name, inputs, [], *outputs)
        return str(writer)
    y, *statistics = outputs
    epilogue: list[Step] = [("add", inputs[3:], [])] * pass_.residual
    epilogue += [("relu", [], [0])] * bool(pass_.activation)
    normalised = writer.virtual(y) if epilogue else y
    writer.node(pass_.name, inputs[:3], [pass_.eps], normalised, *statistics)
    writer.chain(normalised, epilogue, y)
    return str(writer)


def _whole(pass_: Pass, *operands: Any) -> Route:
    graph, failure = _graph(pass_, operands), None
    for engine, _ in cudnn_graph.engines(graph):
        try:
            workspace = cudnn_graph.build(graph, engine, pass_.options.workspace_limit)
            break
        except UnsupportedError as error:
            failure = error
    else:
        raise UnsupportedError(f"cuDNN has no engine: {failure}")

    def run(*operands: Array) -> list[Array]:
        attributes = {"graph": graph, "engine": engine}
        return native.call(f"cudnn_{pass_.name}", pass_.results(*operands), operands, attributes, workspace)

    return Route("cudnn", run, engine, workspace)


def route(pass_: Pass, *operands: Any) -> Route:
    try:
        return _whole(pass_, *operands)
    except UnsupportedError as error:
        if not (isinstance(pass_, WholeForward) and pass_.activation):
            raise
        reason, activation = f"unfused: {error}", pass_.activation
    plain = _whole(dataclasses.replace(pass_, activation=IDENTITY, residual=False), *operands[:3])

    def run(*operands: Array) -> list[Array]:
        y, *statistics = plain.run(*operands[:3])
        return [activation(sum(operands[3:], y)), *statistics]

    return dataclasses.replace(plain, run=run, reason=reason)
