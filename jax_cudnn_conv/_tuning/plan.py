"""One way to run a convolution pass, in a form that the tuning cache can store."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from jax import Array

from .._backends.cuda import depthwise, norm_kernels
from .._backends.cudnn import cudnn_conv, cudnn_matmul, cudnn_taps
from .._backends.protocol import Route
from .._base.errors import UnsupportedError
from .._passes.norm import Statistics, moments
from .._passes.problem import Problem
from .._rewrites.pixel_blocks import PixelBlocks
from .._rewrites.rewrites import AsFprop, ExplicitPadding, MergeGroups, PadChannels, RepeatChannels, Rewrite
from .._rewrites.unfold import Unfold

_REWRITES: dict[str, Any] = {
    kind.name: kind
    for kind in (AsFprop, ExplicitPadding, MergeGroups, PadChannels, PixelBlocks, RepeatChannels, Unfold)
}
CUDNN_ROUTES = {"cudnn": cudnn_conv, "cudnn_matmul": cudnn_matmul, "cudnn_taps": cudnn_taps}


@dataclasses.dataclass(frozen=True)
class Plan:
    route: str  # One of CUDNN_ROUTES, "cuda" or "xla".
    rewrites: tuple[Rewrite, ...] = ()
    fused: bool = True  # False leaves the epilogue to separate kernels.
    engine: str = ""
    workspace: int = 0  # The engine's.

    def problems(self, problem: Problem) -> list[Problem]:
        """The problem before each rewrite, and the one that is left after all."""
        problems = [problem if self.fused else problem.bare()]
        for rewrite in self.rewrites:
            problems.append(rewrite.inner(problems[-1]))
        return problems

    def copied_bytes(self, problem: Problem) -> int:
        problems = self.problems(problem)
        copies = [b.bytes(rewrite.copies(a)) for rewrite, a, b in zip(self.rewrites, problems, problems[1:])]
        return sum(copies) + (cudnn_taps.scratch_bytes(problems[-1]) if self.route == "cudnn_taps" else 0)

    def to_json(self) -> dict[str, Any]:
        rewrites = [{"name": rewrite.name, **dataclasses.asdict(rewrite)} for rewrite in self.rewrites]
        return dataclasses.asdict(self) | {"rewrites": rewrites}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Plan":
        rewrites = tuple(
            _REWRITES[entry["name"]](
                **{key: tuple(v) if isinstance(v, list) else v for key, v in entry.items() if key != "name"}
            )
            for entry in fields["rewrites"]
        )
        return cls(
            fields["route"], rewrites, bool(fields["fused"]), str(fields["engine"]), int(fields["workspace"])
        )

    def __str__(self) -> str:
        product = [self.route.removeprefix("cudnn_")] * self.route.startswith("cudnn_")
        return " ".join(
            [*map(str, self.rewrites), *product, self.engine or self.route] + ["unfused"] * (not self.fused)
        )


def _innermost(plan: Plan, problem: Problem) -> Route:
    if plan.route == "xla":
        return Route("xla", problem.pass_.twin)
    if plan.route == "cuda":
        return depthwise.route(problem)
    return CUDNN_ROUTES[plan.route].route(problem, plan.engine, plan.workspace)


def _with_epilogue(problem: Problem, run_bare: Any, a: Array, b: Array, *addends: Array) -> Sequence[Array]:
    (out,) = run_bare(a, b)
    out = problem.pass_.epilogue.pointwise(out, addends, out.dtype)
    if not problem.pass_.epilogue.moments:
        return [out]
    try:
        return [out, *norm_kernels.route(Statistics(options=problem.options), out).run(out)]
    except UnsupportedError:  # No room for the kernel's workspace.
        return [out, moments(out)]


def route_of(plan: Plan, problem: Problem, reason: str = "") -> Route:
    *outer, innermost = plan.problems(problem)
    route = _innermost(plan, innermost)
    run = route.run
    for rewrite, source in reversed(list(zip(plan.rewrites, outer))):
        run = functools.partial(rewrite.run, source, run)
    if not plan.fused:
        run = functools.partial(_with_epilogue, problem, run)
    named = dataclasses.replace(plan, engine=route.engine)
    return Route(route.name, run, "" if plan == Plan("xla") else str(named), route.workspace, reason)
