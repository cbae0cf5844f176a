"""cuDNN's batch-norm graphs."""

import dataclasses
import math
from typing import Any

from jax import Array

from .._core.activations import IDENTITY
from .._core.errors import UnsupportedError
from .._core.norm_passes import CudnnForward, CudnnInference
from .._core.passes import Pass
from . import cudnn_graph, native
from .cudnn_graph import GraphWriter, Step
from .route import Route


def _graph(step: Pass, operands: Any) -> str:
    def dims(array: Any) -> tuple[int, ...]:
        *outer, channels = array.shape
        return (math.prod(outer[:1]), math.prod(outer[1:]), 1, channels)

    notes = ["nondeterministic"] * step.options.deterministic
    writer = GraphWriter(operands[0].dtype, notes, step.options.blocked_engines)
    inputs = [writer.input(dims(operand), operand.dtype) for operand in operands]
    outputs = [writer.buffer(dims(result), result.dtype) for result in step.results(*operands)]
    if isinstance(step, CudnnInference):  # cuDNN's own node for this finds no engine.
        operations = zip(("subtract", "multiply", "multiply", "add"), inputs[1:])
        writer.chain(inputs[0], [(op, [vector], []) for op, vector in operations], outputs[0])
        return str(writer)
    if not isinstance(step, CudnnForward):
        writer.node(step.name, inputs, [], *outputs)
        return str(writer)
    y, *statistics = outputs
    epilogue: list[Step] = [("add", inputs[3:], [])] * step.residual
    epilogue += [("relu", [], [0])] * bool(step.activation)
    normalised = writer.virtual(y) if epilogue else y
    writer.node(step.name, inputs[:3], [step.eps], normalised, *statistics)
    writer.chain(normalised, epilogue, y)
    return str(writer)


def _whole(step: Pass, *operands: Any) -> Route:
    graph, failure = _graph(step, operands), None
    for engine, _ in cudnn_graph.engines(graph):
        try:
            workspace = cudnn_graph.build(graph, engine, step.options.workspace_limit)
            break
        except UnsupportedError as error:
            failure = error
    else:
        raise UnsupportedError(f"cuDNN has no engine: {failure}")

    def run(*operands: Array) -> list[Array]:
        attributes = {"graph": graph, "engine": engine}
        return native.call(f"cudnn_{step.name}", step.results(*operands), operands, attributes, workspace)

    return Route("cudnn", run, engine, workspace)


def route(step: Pass, *operands: Any) -> Route:
    try:
        return _whole(step, *operands)
    except UnsupportedError as error:
        if not (isinstance(step, CudnnForward) and step.activation):
            raise
        reason, activation = f"unfused: {error}", step.activation
    plain = _whole(dataclasses.replace(step, activation=IDENTITY, residual=False), *operands[:3])

    def run(*operands: Array) -> list[Array]:
        y, *statistics = plain.run(*operands[:3])
        return [activation(sum(operands[3:], y)), *statistics]

    return dataclasses.replace(plain, run=run, reason=reason)
