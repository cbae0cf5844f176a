"""The plans that can run a convolution, in the order that fixed rules prefer them."""

import functools
import math
from collections.abc import Iterator

from .._backends.sums import is_thin_gradient
from .._passes.problem import Problem
from .._rewrites.channels import RepeatChannels
from .._rewrites.space import AsFprop
from .._rewrites.table import Form
from . import cost, forms
from .candidates import CLOSE_TO_OWN_BEST, Candidates
from .plan import Plan

_WORTH_A_REWRITE = 2  # Untimed, a rewrite must promise this factor.
_WORTH_COMPILING_BYTES = 2**22  # An engine compiled at run time takes up to a second or two to build.
MOST_SECONDS_FOR_ANY_ENGINE = 1e-5  # A longer pass needs an engine with tensor cores.
FAVOURITES = 3  # Of cuDNN's heuristic.
_OWN_PLANS = 2


class ConvRules(Candidates):
    problem: Problem

    @functools.cached_property
    def ranked(self) -> list[Form]:
        return forms.ranked(self.problem.bare())

    @functools.cached_property
    def _untimed_order(self) -> list[Form]:
        problem, ranked = self.problem, list(self.ranked)
        if () in ranked and cost.estimate(problem) < _WORTH_A_REWRITE * cost.estimate(problem, ranked[0]):
            ranked.insert(0, ranked.pop(ranked.index(())))
        return ranked

    @property
    def is_worth_compiling(self) -> bool:
        return cost.output_bytes(self.problem) >= _WORTH_COMPILING_BYTES

    def bare_plan(self, backend: str, form: Form) -> Plan:
        return Plan(backend, form, fused=not self.problem.pass_.epilogue)

    def fused_plan(self) -> Plan:
        flips = self.problem.op == "dgrad" and max(self.problem.geometry.strides) == 1
        return Plan("cudnn", (AsFprop(),) if flips else ())

    def depthwise_kernels(self) -> list[Plan]:
        ins, outs = self.problem.group_channels
        if ins > 1 or (self.forced != "cuda" and (self.forced or self.problem.geometry.groups == 1)):
            return []
        if outs > 1:
            return self.configured(self.bare_plan("cuda", (RepeatChannels(),)))
        return self.configured(Plan("cuda")) or self.configured(self.bare_plan("cuda", ()))

    @functools.cached_property
    def modelled(self) -> list[tuple[float, Plan]]:
        """Our modelled kernels' best plans in order, each with its time as a multiple of cuDNN's."""
        problem = self.problem
        if self.forced == "cudnn" or problem.group_channels[0] == 1 < problem.geometry.groups:
            return []
        best = self._untimed_order[0] if self.ranked else ()
        expected = sorted(
            (
                (ratio, form, configuration)
                for form in forms.for_own_kernels(problem, self.ranked)
                for configuration, ratio in cost.own_over_cudnn(problem, form, best).items()
            ),
            key=lambda entry: entry[0],
        )
        return [
            (ratio, plan)
            for ratio, form, configuration in expected[:_OWN_PLANS]
            if ratio < CLOSE_TO_OWN_BEST * expected[0][0]
            for plan in self._own_plans(form)
            if plan.configuration == configuration
        ]

    def modelled_plans(self, most_over_cudnn: float = 1) -> list[Plan]:
        return [plan for ratio, plan in self.modelled if ratio < most_over_cudnn]

    def _is_modelled(self, plan: Plan) -> bool:
        return plan.configuration in cost.modelled_kernels(plan.problems(self.problem)[-1])

    def _own_plans(self, form: Form) -> list[Plan]:
        """With the epilogue where a kernel has it. A form takes along only fprop's, and no moments."""
        may_fuse = not (form and (self.problem.pass_.epilogue.moments or self.problem.op != "fprop"))
        fused = self.configured(Plan("cuda", form)) if may_fuse else []
        taken = {plan.configuration for plan in fused}
        bare = self.configured(self.bare_plan("cuda", form))
        return fused + [plan for plan in bare if plan.configuration not in taken]

    def product_kernels(self) -> list[Plan]:
        """Ours for a 1x1 fprop. They beat cuDNN only on some problems, so they must win a timing."""
        problem = self.problem
        if self.forced or not problem.geometry.groups == 1 < problem.channels_in:
            return []
        tried = [(), *forms.filling_a_tile(problem)] if problem.pass_.epilogue else [()]
        plans = (plan for form in tried for plan in self.configured(Plan("cuda", form)))
        return [plan for plan in plans if not self._is_modelled(plan)]

    def _tiny_kernel(self) -> list[Plan]:
        """Ours for a layer with a fixed norm that is mostly its launch. With cuDNN it would take two."""
        plans = self.product_kernels() if self.problem.pass_.epilogue.scale else []
        return [plan for plan in plans if plan == Plan("cuda", configuration="direct")]

    def elementwise_gradient(self) -> list[Plan]:
        """XLA adds other gradients of the same image to this one for nothing, which no timing shows."""
        applies = is_thin_gradient(self.problem) and self.is_worth_compiling and not self.forced
        return self.configured(Plan("xla_sums")) if applies else []

    def by_rule(self) -> Iterator[Plan]:
        yield from self.elementwise_gradient()
        yield from self.depthwise_kernels()
        yield from self._tiny_kernel()
        yield from self.modelled_plans(math.inf if self.forced == "cuda" else 1)
        if self.forced == "cuda":
            for form in dict.fromkeys([(), *forms.for_own_kernels(self.problem, self.ranked)]):
                yield from self._own_plans(form)
            return
        problem, ranked, epilogue = self.problem, self._untimed_order, self.problem.pass_.epilogue
        if problem.dtype.name == "bfloat16" and self.gpu.architecture < 80 and not self.forced:
            self.refusals.append("cuDNN has no bfloat16 before sm80")
            return
        # Only the GPU itself can say whether cuDNN has an engine for an epilogue.
        if epilogue and ranked[:1] == [()] and (self.gpu.is_at_hand or self.forced):
            fused = self.configured(self.fused_plan())
            fused = fused if self.is_worth_compiling else self.precompiled(fused)
            yield from self._without_traps(fused)
        traps = []
        for form in ranked + forms.last_resorts(problem.bare()):
            yield from self.precompiled(self.configured(self.bare_plan("cudnn_matmul", form)))
            plans = self.configured(self.bare_plan("cudnn", form))
            yield from self._without_traps(plans)
            traps += plans
        yield from traps

    def _without_traps(self, plans: list[Plan]) -> list[Plan]:
        """Of a heat that needs tensor cores, the engines with them, if one is a favourite of cuDNN's."""
        problem = self.problem
        if not plans or problem.exact or problem.dtype.itemsize > 4 or problem.geometry.groups > 1:
            return plans
        if cost.estimate(problem, plans[0].form) < MOST_SECONDS_FOR_ANY_ENGINE:
            return plans
        fast = self.on_tensor_cores(plans)
        return fast if set(fast) & set(plans[:FAVOURITES]) else []

    def allows(self, plan: Plan) -> bool:
        return super().allows(plan) and forms.keeps_members_apart(self.problem, plan)
