"""Which plans are worth considering for a problem, and in what order. Nothing here runs on the GPU."""

import dataclasses
import math
from collections.abc import Iterable, Iterator

from .._core.errors import UnsupportedError
from . import cudnn_graph, cudnn_matmul, depthwise, forms
from .forms import Form
from .pixel_blocks import PixelBlocks
from .plan import CUDNN_ROUTES, Plan
from .problem import Problem
from .rewrites import AsFprop, RepeatChannels

# A shorter pass is mostly its launch, and a longer one takes too long to time.
_LEAST_SECONDS, _MOST_SECONDS = 7.5e-6, 0.02
_LEAST_FUSED_SECONDS = 8e-5  # Fused engines differ by a tenth or so, and each is slow to build.
_HOPELESS = 8  # Times the best form's estimate.
_PROMISING = 1.5
_WORTH_A_REWRITE = 2  # Untimed, a rewrite must promise this factor.
_WORTH_COMPILING_BYTES = 2**22  # An engine compiled at run time takes up to a second or two to build.
_AUTO_FORMS, _AUTO_ENGINES, _AUTO_FUSED_ENGINES, _AUTO_ENGINES_PER_REWRITE = 4, 5, 3, 2
_MOST_XLA_TAPS = 125  # XLA tunes over every engine, and with large kernels some take minutes.


class Candidates:
    """Collects the reasons for what it leaves out, for the message when nothing is left."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.forced = problem.options.implementation
        self.refusals: list[str] = []
        self.compiled_at_runtime: set[Plan] = set()

    def _graph(self, plan: Plan) -> str:
        return CUDNN_ROUTES[plan.route].graph(plan.problems(self.problem)[-1])

    def _engines(self, plan: Plan) -> list[Plan]:
        """The plan with each of cuDNN's engines, unbuilt."""
        try:
            engines = cudnn_graph.engines(self._graph(plan))
        except UnsupportedError as error:
            self.refusals.append(str(error))
            return []
        plans = [dataclasses.replace(plan, engine=engine.name) for engine in engines]
        self.compiled_at_runtime.update(p for p, engine in zip(plans, engines) if engine.compiled_at_runtime)
        return plans

    def _plain(self, form: Form) -> list[Plan]:
        return self._engines(Plan("cudnn", form, fused=not self.problem.step.epilogue))

    def _products(self, form: Form, fused: bool = True) -> list[Plan]:
        plan = Plan("cudnn_matmul", form, fused)
        return self._engines(plan) if cudnn_matmul.applies(plan.problems(self.problem)[-1]) else []

    def _fused(self) -> list[Plan]:
        problem = self.problem
        flips = problem.op == "dgrad" and max(problem.geometry.strides) == 1
        return self._engines(Plan("cudnn", (AsFprop(),) if flips else ()))

    def _fused_in_blocks(self, ranked: list[Form]) -> list[Plan]:
        if self.problem.op != "fprop" or self.problem.step.epilogue.moments:
            return []
        blocks = [form for form in ranked if len(form) == 1 and isinstance(form[0], PixelBlocks)]
        return self._engines(Plan("cudnn", blocks[0])) if blocks else []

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
        if self.forced == "cuda":
            return
        ranked = self._untimed_forms()
        if problem.step.epilogue and not problem.step.epilogue.moments and ranked[:1] == [()]:
            large = forms.output_bytes(problem) >= _WORTH_COMPILING_BYTES
            yield from (plan for plan in self._fused() if large or plan not in self.compiled_at_runtime)
        for form in ranked:
            products = self._products(form, fused=not problem.step.epilogue)
            yield from (plan for plan in products if plan not in self.compiled_at_runtime)
            yield from self._plain(form)

    def worth_timing(self) -> bool:
        problem = self.problem
        estimates = {form: forms.estimate(problem, form) for form in forms.ranked(problem.bare())}
        seconds = min(estimates.values(), default=_MOST_SECONDS)
        if self.forced == "cuda" or seconds >= _MOST_SECONDS:
            return False
        if problem.options.search == "exhaustive":
            return True
        if seconds < _LEAST_SECONDS or problem.step.wide or Plan("cuda") in self.own_kernel():
            return False
        geometry = problem.geometry
        rivals = [time for form, time in estimates.items() if form not in ((), (AsFprop(),))]
        rewritable = () not in estimates or min(rivals, default=math.inf) < _PROMISING * estimates[()]
        narrow = min(problem.group_channels) < forms.FULL_TILE
        if (
            problem.step.epilogue.moments
        ):  # They cost cuDNN's epilogue about as much as our own pass over the result.
            return False
        if problem.step.epilogue:
            return seconds >= _LEAST_FUSED_SECONDS or (narrow and seconds >= _LEAST_FUSED_SECONDS / 4)
        if rewritable or narrow:
            return True
        # Otherwise the first choice is within a few per cent of the best, with these exceptions.
        strided = max(geometry.strides) > 1 and (
            problem.op == "dgrad" or geometry.strides == geometry.kernel_size
        )
        return not cudnn_matmul.applies(problem) and (strided or problem.dtype.itemsize > 2)

    def to_time(self, unfused: Plan | None) -> list[Plan]:
        """Likeliest first, since the budget may end the search. `unfused` is the best without the epilogue."""
        problem, everything = self.problem, self.problem.options.search == "exhaustive"

        def some(plans: list[Plan], count: int) -> list[Plan]:
            return plans if everything else plans[:count]

        ranked = forms.ranked(problem.bare())
        limit = _HOPELESS * forms.estimate(problem, ranked[0])
        ranked = [form for form in ranked if forms.estimate(problem, form) < limit]
        if unfused:
            direct = [self._fused(), self._products(())] if () in ranked else []
            lists = [
                [unfused],
                *(some(p, _AUTO_FUSED_ENGINES) for p in (*direct, self._fused_in_blocks(ranked))),
            ]
        else:
            tried = [form for i, form in enumerate(ranked) if everything or i < _AUTO_FORMS or not form]
            lists = [some(self._plain(f), _AUTO_ENGINES_PER_REWRITE if f else _AUTO_ENGINES) for f in tried]
            lists += [some(self._products(form), 1) for form in tried]
            if not everything:
                lists = [[p for p in plans if p not in self.compiled_at_runtime] for plans in lists]
        # XLA tunes each convolution itself, over the same engines, for a second or more.
        xla = everything and not self.forced and () in ranked and problem.geometry.taps <= _MOST_XLA_TAPS
        return _in_turns([self.own_kernel(), *lists, [Plan("xla")] * xla])

    def built(self, plan: Plan) -> Plan | None:
        """The plan with its workspace, or None if it fails to build or exceeds the limit."""
        if plan.route not in CUDNN_ROUTES:
            return plan
        limit = self.problem.options.workspace_limit - plan.copied_bytes(self.problem)
        try:
            graph = self._graph(plan)
            return dataclasses.replace(plan, workspace=cudnn_graph.build(graph, plan.engine, max(limit, 0)))
        except UnsupportedError as error:
            self.refusals.append(str(error))
            return None


def _in_turns(lists: Iterable[list[Plan]]) -> list[Plan]:
    """The first of each list, then the second of each, and so on."""
    ranked = [(rank, plan) for plans in lists for rank, plan in enumerate(plans)]
    return [plan for _, plan in sorted(ranked, key=lambda pair: pair[0])]
