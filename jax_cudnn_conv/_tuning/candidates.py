"""The plans that can run a problem, and the order in which fixed rules prefer them."""

import dataclasses
from collections.abc import Iterator

from .._backends.cuda import depthwise
from .._backends.cudnn import cudnn_graph, cudnn_matmul, cudnn_taps
from .._base.errors import UnsupportedError
from .._passes.problem import Problem
from .._rewrites.rewrites import AsFprop, RepeatChannels
from . import forms
from .forms import Form
from .plan import CUDNN_ROUTES, Plan

_WORTH_A_REWRITE = 2  # Untimed, a rewrite must promise this factor.
_WORTH_COMPILING_BYTES = 2**22  # An engine compiled at run time takes up to a second or two to build.


class Candidates:
    """Collects the reasons for what it leaves out, for the message when nothing is left."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.forced = problem.options.implementation
        self.refusals: list[str] = []
        self.compiled_at_runtime: set[Plan] = set()

    def _graph(self, plan: Plan) -> str:
        return CUDNN_ROUTES[plan.route].graph(plan.problems(self.problem)[-1])

    def engines(self, plan: Plan) -> list[Plan]:
        """The plan with each of cuDNN's engines, unbuilt."""
        try:
            engines = cudnn_graph.engines(self._graph(plan))
        except UnsupportedError as error:
            self.refusals.append(str(error))
            return []
        plans = [dataclasses.replace(plan, engine=engine.name) for engine in engines]
        self.compiled_at_runtime.update(p for p, engine in zip(plans, engines) if engine.compiled_at_runtime)
        return plans

    def precompiled(self, plans: list[Plan]) -> list[Plan]:
        return [plan for plan in plans if plan not in self.compiled_at_runtime]

    def on_tensor_cores(self, plans: list[Plan]) -> list[Plan]:
        """Of plans that differ only in their engine."""
        names = cudnn_graph.on_tensor_cores(self._graph(plans[0])) if plans else ()
        return [plan for plan in plans if plan.engine in names]

    def convolutions(self, form: Form) -> list[Plan]:
        """Plans that leave any epilogue to other kernels."""
        return self.engines(Plan("cudnn", form, fused=not self.problem.pass_.epilogue))

    def products(self, form: Form) -> list[Plan]:
        """The same, for a form that is a matrix product."""
        plan = Plan("cudnn_matmul", form, fused=not self.problem.pass_.epilogue)
        return self.engines(plan) if cudnn_matmul.applies(plan.problems(self.problem)[-1]) else []

    def by_taps(self) -> list[Plan]:
        problem, plan = self.problem, Plan("cudnn_taps")
        fits = plan.copied_bytes(problem) <= problem.options.workspace_limit
        return self.engines(plan) if cudnn_taps.applies(problem) and fits else []

    def fused(self) -> list[Plan]:
        flips = self.problem.op == "dgrad" and max(self.problem.geometry.strides) == 1
        return self.engines(Plan("cudnn", (AsFprop(),) if flips else ()))

    def own_kernel(self) -> list[Plan]:
        problem = self.problem
        ins, outs = problem.group_channels
        if self.forced != "cuda" and (self.forced or ins > 1 or problem.geometry.groups == 1):
            return []
        plan = Plan("cuda")
        if ins == 1 < outs:
            plan = Plan("cuda", (RepeatChannels(),), fused=not problem.pass_.epilogue)
        try:
            depthwise.route(plan.problems(problem)[-1])
        except UnsupportedError as error:
            self.refusals.append(str(error))
            return []
        return [plan]

    def _untimed_forms(self) -> list[Form]:
        problem = self.problem.bare()
        ranked = forms.ranked(problem)
        if () in ranked and forms.estimate(problem) < _WORTH_A_REWRITE * forms.estimate(problem, ranked[0]):
            ranked.insert(0, ranked.pop(ranked.index(())))
        return ranked + forms.last_resorts(problem)

    def by_rule(self) -> Iterator[Plan]:
        """The first of these that builds is the untimed choice."""
        yield from self.own_kernel()
        if self.forced == "cuda":
            return
        ranked, epilogue = self._untimed_forms(), self.problem.pass_.epilogue
        if epilogue and not epilogue.moments and ranked[:1] == [()]:
            large = forms.output_bytes(self.problem) >= _WORTH_COMPILING_BYTES
            yield from self.fused() if large else self.precompiled(self.fused())
        for form in ranked:
            yield from self.precompiled(self.products(form))
            yield from self.convolutions(form)

    def built(self, plan: Plan) -> Plan | None:
        """The plan with its workspace, or None if it fails to build or exceeds the limit."""
        if plan.route not in CUDNN_ROUTES:
            return plan
        limit = max(0, self.problem.options.workspace_limit - plan.copied_bytes(self.problem))
        try:
            return dataclasses.replace(
                plan, workspace=cudnn_graph.build(self._graph(plan), plan.engine, limit)
            )
        except UnsupportedError as error:
            self.refusals.append(str(error))
            return None

    def forget(self, plan: Plan) -> None:
        if plan.route in CUDNN_ROUTES:
            cudnn_graph.forget(self._graph(plan), plan.engine)
