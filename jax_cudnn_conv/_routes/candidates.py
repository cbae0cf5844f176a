"""Which plans are worth considering for a problem, and in what order. Nothing here runs on the GPU."""

import dataclasses
from collections.abc import Iterable, Iterator

from .._core.errors import UnsupportedError
from . import cudnn_conv, cudnn_graph, depthwise, forms, matmul
from .forms import Form
from .plan import Plan
from .problem import Problem
from .rewrites import AsFprop, RepeatChannels

# A pass shorter than this gains less from tuning than a launch costs, and a longer one takes too long to time.
_TIMED_SECONDS = (3.2e-6, 0.02)
_HOPELESS = 8  # Times the best form's estimate.
_WORTH_A_REWRITE = 2  # Untimed, a rewrite must promise this factor.
_WORTH_COMPILING_BYTES = 2**22  # An engine compiled at run time takes a second or two to build.
_WORTH_MOMENTS_BYTES = 2**26  # A smaller output is still in the L2 cache when its statistics are taken.
_AUTO_FORMS, _AUTO_ENGINES, _AUTO_ENGINES_PER_REWRITE = 4, 5, 2
_MOST_XLA_TAPS = 125  # XLA tunes over every engine, and with large kernels some take minutes.


class Candidates:
    """Collects the reasons for what it leaves out, for the message when nothing is left."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.forced = problem.options.implementation
        self.refusals: list[str] = []

    def _engines(self, form: Form, fused: bool) -> list[tuple[Plan, bool]]:
        """cuDNN's plans for a form, unbuilt, each with whether it is compiled at run time."""
        if self.forced == "cuda":
            return []
        plan = Plan("cudnn", form, fused)
        try:
            engines = cudnn_graph.engines(cudnn_conv.graph(plan.problems(self.problem)[-1]))
        except UnsupportedError as error:
            self.refusals.append(str(error))
            return []
        return [(dataclasses.replace(plan, engine=name), compiled) for name, compiled in engines]

    def _plain(self, form: Form) -> list[Plan]:
        return [plan for plan, _ in self._engines(form, fused=not self.problem.step.epilogue)]

    def _fused(self) -> list[tuple[Plan, bool]]:
        problem = self.problem
        flips = problem.op == "dgrad" and max(problem.geometry.strides) == 1
        return self._engines((AsFprop(),) if flips else (), fused=True)

    def own_kernel(self) -> list[Plan]:
        problem = self.problem
        ins, outs = problem.group_channels
        if self.forced != "cuda" and (self.forced or ins > 1 or problem.geometry.groups == 1):
            return []
        plan = Plan("cuda")
        if ins == 1 < outs:
            plan = Plan("cuda", (RepeatChannels(),), fused=not problem.step.epilogue)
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
        """Plans in the order that fixed rules prefer. The first that builds is the untimed choice."""
        problem = self.problem
        yield from self.own_kernel()
        if problem.step.wide and not self.forced and matmul.applies(problem):
            yield Plan("matmul")
        if self.forced == "cuda":
            return
        ranked = self._untimed_forms()
        if problem.step.epilogue and not problem.step.epilogue.moments and ranked[:1] == [()]:
            large = forms.output_bytes(problem) >= _WORTH_COMPILING_BYTES
            yield from (plan for plan, compiled in self._fused() if large or not compiled)
        for form in ranked:
            yield from self._plain(form)

    def worth_timing(self) -> bool:
        problem, options = self.problem, self.problem.options
        if options.search == "heuristic" or options.deterministic or self.forced == "cuda":
            return False
        least, most = _TIMED_SECONDS
        seconds = min((forms.estimate(problem, form) for form in forms.ranked(problem.bare())), default=most)
        if options.search == "exhaustive":
            return seconds < most
        if problem.step.epilogue.moments and forms.output_bytes(problem) < _WORTH_MOMENTS_BYTES:
            return False
        return least < seconds < most and self._heuristic_misses()

    def _heuristic_misses(self) -> bool:
        return not (self.own_kernel() and self.problem.group_channels == (1, 1))

    def to_time(self, unfused: Plan | None) -> list[Plan]:
        """Likeliest first, since the budget may end the search. `unfused` is the best without the epilogue."""
        problem, everything = self.problem, self.problem.options.search == "exhaustive"
        plans = self.own_kernel()
        if unfused:
            plans += [unfused, *(plan for plan, _ in self._fused()[: None if everything else _AUTO_ENGINES])]
            ranked: list[Form] = [()]
        else:
            ranked = forms.ranked(problem)
            ranked = [
                f
                for f in ranked
                if forms.estimate(problem, f) < _HOPELESS * forms.estimate(problem, ranked[0])
            ]
            ranked = ranked if everything else [f for i, f in enumerate(ranked) if i < _AUTO_FORMS or not f]
            lists = [
                self._plain(form)[
                    : None if everything else _AUTO_ENGINES_PER_REWRITE if form else _AUTO_ENGINES
                ]
                for form in ranked
            ]
            plans += _in_turns(lists)
        if self.forced or problem.step.epilogue.moments:
            return plans
        others = [
            Plan("matmul", f) for f in ranked if matmul.applies(Plan("matmul", f).problems(problem)[-1])
        ][:1]
        if everything and () in ranked and problem.geometry.taps <= _MOST_XLA_TAPS and not problem.step.wide:
            others.append(Plan("xla"))
        return list(dict.fromkeys(plans[:_AUTO_ENGINES] + others + plans[_AUTO_ENGINES:]))

    def built(self, plan: Plan) -> Plan | None:
        """The plan with its workspace, or None if it fails to build or exceeds the limit."""
        if plan.route != "cudnn":
            return plan
        limit = self.problem.options.workspace_limit - plan.copied_bytes(self.problem)
        try:
            graph = cudnn_conv.graph(plan.problems(self.problem)[-1])
            return dataclasses.replace(plan, workspace=cudnn_graph.build(graph, plan.engine, max(limit, 0)))
        except UnsupportedError as error:
            self.refusals.append(str(error))
            return None


def _in_turns(lists: Iterable[list[Plan]]) -> list[Plan]:
    """The first of each list, then the second of each, and so on."""
    ranked = [(rank, plan) for plans in lists for rank, plan in enumerate(plans)]
    return [plan for _, plan in sorted(ranked, key=lambda pair: pair[0])]
