"""Has a convolution take the moments for a norm outside its chain, as in a pre-activation block."""

import dataclasses

from ..._fusion.chain import Chain, Operands
from ..._fusion.strategies import upsampling
from ..._tuning import outlook
from ..graphs.graph import Graph
from .nodes import add_chain, read_chain

_SPARED_IMAGES = 1


def _needs_moments(chain: Chain, operands: Operands) -> bool:
    is_alone = not chain.conv and len(operands.inputs) == 1 and operands.mask is None
    return bool(is_alone and chain.norm and chain.norm.uses_moments)


def _can_measure(chain: Chain, operands: Operands) -> bool:
    """Only our own kernels take moments for less than a pass of their own."""
    conv = chain.conv
    if (
        not conv
        or conv.op != "fprop"
        or len(operands.inputs) > 1
        or chain.norm
        or chain.pool
        or chain.measures
    ):
        return False
    if chain.upsampling:
        return upsampling.can_measure(chain, operands)
    return chain.activation.output_gives_slope and outlook.favours_own_pass(
        conv, "fprop", operands.x, operands.kernel, _SPARED_IMAGES
    )


def measure_ahead(graph: Graph) -> None:
    for node in graph.nodes():
        if node.op != "chain":
            continue
        chain, operands, outcome = read_chain(node)
        if not (_needs_moments(chain, operands) and outcome.moments and operands.x.op in ("chain", "conv")):
            continue
        source = operands.x.node
        earlier, of_earlier, made = read_chain(source)
        if (
            made.parts == [operands.x]
            and earlier.options == chain.options
            and _can_measure(earlier, of_earlier)
        ):
            measured = outcome.moments.alike()
            measuring = dataclasses.replace(earlier, measures=chain.norm)
            add_chain(measuring, of_earlier, made._replace(measured=measured), source.origin)
            add_chain(chain, operands._replace(measured=measured), outcome, node.origin)
