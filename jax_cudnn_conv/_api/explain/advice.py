"""The one change that would gain the most. Those that reach more of a step are tried first."""

import collections
from collections.abc import Sequence

from ..._fusion import labels
from . import totals
from .report import Explanation
from .traffic import Step

_WORTH_A_CHANGE = 0.05  # Of the traffic.
_REMEDIES = {
    labels.WIDER_RESULT: "Give the norms their input's dtype. In Flax they otherwise return float32.",
    labels.ANOTHER_USE: "Keep no value from inside a layer, as sow and capture_intermediates do.",
}
_WRAP = "Wrap the model, as accelerate(model), or a model that is a plain function, as fuse(apply)."
_WRAP_THE_MODEL = "Wrap the model in place of the step: accelerate(model), or fuse(loss) inside jax.grad."
_FUSE = "Use fuse(function) in place of accelerate(function), which fuses nothing in a plain function."
_MIX = "Most products are float32. For mixed precision, give dtype=jnp.bfloat16 to accelerate or fuse."


def _wraps_a_gradient(steps: Sequence[Step]) -> bool:
    """Whether a gradient is taken inside the function that `accelerate` wraps, and not around it."""
    insides = (step.scope.partition(labels.WHOLE_FUNCTION)[2] for step in steps)
    return any(map(totals.is_backward, insides))


def next_step(explanation: Explanation, steps: Sequence[Step]) -> str:
    if not explanation.fused:
        if ("convolution", totals.NOT_WRAPPED) in explanation.left and not explanation.rerouted:
            return _WRAP
        if any(what == labels.WHOLE_FUNCTION for what, _ in explanation.left):
            return _WRAP_THE_MODEL if _wraps_a_gradient(steps) else _FUSE
    in_float32 = sum(count for (_, dtype), count in explanation.types.items() if dtype == "float32")
    if 2 * in_float32 > sum(explanation.types.values()):
        return _MIX
    shares: dict[str, float] = collections.defaultdict(float)
    for leftover in explanation.leftovers:
        shares[leftover.reason] += leftover.share
    remedies = _REMEDIES | {totals.NOT_WRAPPED: _WRAP, labels.PLAIN_FUNCTION: _FUSE}
    reason = max(remedies, key=shares.__getitem__)
    return remedies[reason] if shares[reason] >= _WORTH_A_CHANGE else ""
