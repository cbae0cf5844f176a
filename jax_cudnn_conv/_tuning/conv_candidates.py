"""The plans that can run a convolution: which of them fixed rules prefer, and which are timed."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

from .._backends.cudnn.matmul import is_product
from .._passes.problem import Problem
from .._rewrites.channels import RepeatChannels
from .._rewrites.pixel_blocks import PixelBlocks
from .._rewrites.space import AsFprop
from .._rewrites.table import Form
from .._rewrites.unfold import Unfold
from . import cost, forms
from .candidates import Candidates, Heat, Stage
from .plan import Plan

_WORTH_A_REWRITE = 2  # Untimed, a rewrite must promise this factor.
_WORTH_COMPILING_BYTES = 2**22  # An engine compiled at run time takes up to a second or two to build.
# A pass with less work is mostly its launch, and a longer one takes too long to time.
_LEAST_SECONDS, _MOST_SECONDS = 1e-6, 0.02
_LEAST_FUSED_SECONDS = 8e-5  # Fused engines differ by a tenth or so, and each is slow to build.
_MOST_PRODUCT_SECONDS = 7e-5  # A longer matrix product fills the GPU with any of its kernels.
_MOST_SECONDS_FOR_ANY_ENGINE = 1e-5
_UNLIKELY, _HOPELESS = 2.5, 8  # Times the best form's estimate.
_AUTO_FORMS, _AUTO_ENGINES, _AUTO_FUSED_ENGINES = 4, 10, 3
# With a larger kernel candidates are slow to compile, and some of those that XLA would try take minutes.
_MOST_ORDINARY_TAPS = 125


class ConvCandidates(Candidates):
    problem: Problem

    @functools.cached_property
    def ranked(self) -> list[Form]:
        return forms.ranked(self.problem.bare())

    def _bare(self, backend: str, form: Form) -> Plan:
        return Plan(backend, form, fused=not self.problem.pass_.epilogue)

    def _fused(self) -> Plan:
        flips = self.problem.op == "dgrad" and max(self.problem.geometry.strides) == 1
        return Plan("cudnn", (AsFprop(),) if flips else ())

    def _unfused(self) -> Plan:
        return dataclasses.replace(self.choose(self.problem.bare()), fused=False)

    def own_kernels(self) -> list[Plan]:
        ins, outs = self.problem.group_channels
        if self.forced != "cuda" and (self.forced or ins > 1 or self.problem.geometry.groups == 1):
            return []
        if ins == 1 < outs:
            return self.configured(self._bare("cuda", (RepeatChannels(),)))
        return self.configured(Plan("cuda")) or self.configured(self._bare("cuda", ()))

    def is_never_fused(self) -> bool:
        """Moments cost cuDNN's epilogue about as much as our own pass."""
        epilogue = self.problem.pass_.epilogue
        return epilogue.moments and not self.own_kernels() and not (self.exhaustive and self.may_time)

    def by_rule(self) -> Iterator[Plan]:
        yield from self.own_kernels()
        if self.forced == "cuda":
            return
        problem, ranked, epilogue = self.problem, list(self.ranked), self.problem.pass_.epilogue
        if () in ranked and cost.estimate(problem) < _WORTH_A_REWRITE * cost.estimate(problem, ranked[0]):
            ranked.insert(0, ranked.pop(ranked.index(())))
        if epilogue and ranked[:1] == [()]:
            fused = self.configured(self._fused())
            yield from (
                fused if cost.output_bytes(problem) >= _WORTH_COMPILING_BYTES else self.precompiled(fused)
            )
        for form in ranked + forms.last_resorts(problem.bare()):
            yield from self.precompiled(self.configured(self._bare("cudnn_matmul", form)))
            yield from self.configured(self._bare("cudnn", form))

    def budget(self) -> float:
        return 1.5 if self.problem.geometry.taps > _MOST_ORDINARY_TAPS else super().budget()

    def overhead(self, plan: Plan) -> float:
        return cost.overhead(self.problem, plan)

    def _heuristic_misses(self, estimates: dict[Form, float]) -> bool:
        """Elsewhere the rules' first choice is within a few per cent of the best."""
        problem = self.problem
        seconds, epilogue = min(estimates.values()), problem.pass_.epilogue
        narrow = min(problem.group_channels) < cost.FULL_TILE
        if epilogue.moments or problem.pass_.wide:
            return False
        if epilogue:
            return seconds >= _LEAST_FUSED_SECONDS / (4 if narrow else 1)
        if forms.kernel_outweighs(problem, min(problem.group_channels)):
            return True
        if min(time - cost.launch_seconds(form) for form, time in estimates.items()) < _LEAST_SECONDS:
            return False
        return narrow or seconds < _MOST_PRODUCT_SECONDS or not is_product(problem)

    def stages(self) -> list[Stage]:
        estimates = {form: cost.estimate(self.problem, form) for form in self.ranked}
        if self.forced == "cuda" or min(estimates.values(), default=math.inf) >= _MOST_SECONDS:
            return []
        is_depthwise = any(not plan.form for plan in self.own_kernels())
        if self.exhaustive or (not is_depthwise and self._heuristic_misses(estimates)):
            return [Stage(0, self._heats)]
        return []

    def _heat(self, plan: Plan, select: Callable[[list[Plan]], list[Plan]]) -> Heat:
        return Heat(str(plan), lambda: select(self.configured(plan)))

    def _plausible(self, plans: list[Plan]) -> list[Plan]:
        """Far down cuDNN's list are engines without tensor cores, which take up to 10,000 times the best."""
        is_convolution = plans and plans[0].backend == "cudnn"
        if is_convolution and cost.estimate(self.problem, plans[0].form) >= _MOST_SECONDS_FOR_ANY_ENGINE:
            fast = self.on_tensor_cores(plans)
            plans = [plan for rank, plan in enumerate(plans) if plan in fast or rank < (1 if fast else 5)]
        if not self.exhaustive:
            return self.precompiled(plans)[:_AUTO_ENGINES]
        return plans if self.problem.geometry.taps <= _MOST_ORDINARY_TAPS else self.precompiled(plans)

    def _fused_heats(self, ranked: list[Form]) -> list[Heat]:
        problem, heats = self.problem, self.one_by_one([self._unfused()])
        blocks = [form for form in ranked if len(form) == 1 and isinstance(form[0], PixelBlocks)]
        most = 1000 if self.exhaustive else _AUTO_FUSED_ENGINES
        if () in ranked:
            heats.append(self._heat(self._fused(), lambda plans: plans[:most]))
        if blocks and problem.op == "fprop" and not problem.pass_.epilogue.moments:
            heats.append(self._heat(Plan("cudnn", blocks[0]), lambda plans: plans[: most - 1]))
        return heats

    def _bare_heats(self, ranked: list[Form]) -> list[Heat]:
        heats = []
        for rank, form in enumerate(ranked):
            if self.exhaustive or rank < _AUTO_FORMS or not form:
                product = is_product(Plan("cudnn", form).problems(self.problem)[-1])
                if product:
                    heats.append(self._heat(Plan("cudnn_matmul", form), self._plausible))
                if self.exhaustive or not product:
                    heats.append(self._heat(Plan("cudnn", form), self._plausible))
        return heats

    def _heats(self) -> list[Heat]:
        problem = self.problem
        unfolded = [form for form in self.ranked if form == (Unfold(),)]  # What it gains is not in the model.
        ranked = [form for form in self.ranked if form not in unfolded]
        slowdown = {form: cost.estimate(problem, form) / cost.estimate(problem, ranked[0]) for form in ranked}
        # The model misses some things, such as too few outputs to fill the GPU, so the runner-up stays.
        ranked = [
            form
            for rank, form in enumerate(ranked)
            if slowdown[form] < (_HOPELESS if self.exhaustive or rank < 2 else _UNLIKELY)
        ]
        # An earlier heat wins a tie, and a wgrad gets the unfolded input for nothing if fprop has made it.
        ahead = 0 if problem.op == "wgrad" else 1
        if problem.pass_.epilogue:
            heats = self._fused_heats(ranked)
        else:
            heats = self._bare_heats(ranked[:ahead] + unfolded + ranked[ahead:])
        taps = Plan("cudnn_taps")
        fits = taps.copied_bytes(problem) <= problem.options.workspace_limit
        if fits and forms.kernel_outweighs(problem, problem.channels_out):
            heats.insert(1, self._heat(taps, self.precompiled))
        # XLA tunes each convolution itself, over the same engines, for a second or more.
        if (
            self.exhaustive
            and not self.forced
            and () in ranked
            and problem.geometry.taps <= _MOST_ORDINARY_TAPS
        ):
            heats += self.one_by_one([Plan("xla")])
        return self.one_by_one(self.own_kernels()) + heats
