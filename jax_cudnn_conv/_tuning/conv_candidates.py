"""Which of a convolution's plans are timed, in which stage of a search."""

import dataclasses
import math
from collections.abc import Callable

from .._backends.cudnn.matmul import is_product
from .._passes.base import is_half
from .._passes.geometry import FULL_TILE
from .._rewrites.table import Form
from .._rewrites.unfold import Unfold
from . import cost, forms, pace
from .candidates import Heat, Stage
from .conv_rules import FAVOURITES, MOST_SECONDS_FOR_ANY_ENGINE, ConvRules
from .plan import Plan

# A pass with less work is mostly its launch, and a longer one takes too long to time.
_LEAST_SECONDS, _MOST_SECONDS = 1e-6, 0.02
_LEAST_FUSED_SECONDS = 8e-5
_MOST_PRODUCT_SECONDS = 7e-5  # A longer matrix product fills the GPU with any of its kernels.
_UNLIKELY, _HOPELESS = 2.5, 8  # Times the best form's estimate.
_AUTO_FORMS, _AUTO_ENGINES = 4, 10
# With a larger kernel candidates are slow to compile, and some of those that XLA would try take minutes.
_MOST_ORDINARY_TAPS = 125
# A winner that takes so many times its estimate is a reason to look further, each time at a greater cost.
_DOUBTFUL, _BAD, _CLIFF = 1.5, 3, 8
_NOISE_SECONDS = 1e-5
_WORTH_TIMING_OWN, _CLOSE_CALL = 2.5, 1.35  # Times cuDNN's expected time.
_MOST_NARROW_CHANNELS = 128  # On the narrower side. In half types cuDNN is at its best with more.
_LEAST_BANDED_LAUNCHES = 11  # A depthwise pass that takes less time than these cannot pay for the form.
_DEAR_BYTES = 5.4e8  # Losing the time to move so many in every step is a reason too, however long the pass.


class ConvCandidates(ConvRules):
    def is_never_fused(self) -> bool:
        """Moments cost cuDNN's epilogue about as much as our own pass."""
        if not self.problem.pass_.epilogue.moments or (self.exhaustive and self.may_time):
            return False
        likely = self.modelled_plans(_CLOSE_CALL if self.may_time else 1)[:1]
        return not (self.forced == "cuda" or self.depthwise_kernels() or any(plan.fused for plan in likely))

    def budget(self) -> float:
        return 1.5 if self.problem.geometry.taps > _MOST_ORDINARY_TAPS else super().budget()

    def is_due(self, stage: Stage, seconds: float) -> bool:
        """The GPU is measured only once its record calls for a further stage."""
        if seconds <= stage.bar:
            return False
        return not stage.bar or seconds > stage.bar * pace.slowdown(self.problem)

    def overhead(self, plan: Plan) -> float:
        return cost.overhead(self.problem, plan)

    def stages(self) -> list[Stage]:
        if self.forced == "cuda" or self.elementwise_gradient():
            return []
        if not self.exhaustive and any(not plan.form for plan in self.depthwise_kernels()):
            return [Stage(0, self._depthwise_heats)] if self._is_worth_banding() else []
        estimates = {form: cost.estimate(self.problem, form) for form in self.ranked}
        if min(estimates.values(), default=math.inf) >= _MOST_SECONDS:
            return []
        if self.problem.pass_.epilogue.moments and not self.exhaustive:
            return self._stages_with_moments()
        if self.problem.pass_.wide and self.problem.geometry.taps > 1 and not self.exhaustive:
            return self._stages_with_a_wide_result()
        is_unproven = not self.gpu.is_modelled_well and bool(self.modelled_plans())
        if not (self.exhaustive or is_unproven or self._heuristic_misses(estimates)):
            return []
        if self.problem.pass_.epilogue:  # It competes with the plan without one, which has had all stages.
            return [Stage(0, self._heats)]
        expected = min(estimates.values())
        dear = min(cost.estimate(self.problem, form, at_best=True) for form in estimates)
        dear += _DEAR_BYTES / self.gpu.bandwidth
        return [
            Stage(0, self._heats),
            Stage(min(_DOUBTFUL * expected + _NOISE_SECONDS, dear), self._favourites),
            Stage(min(_BAD * expected + _NOISE_SECONDS, dear), self._further_heats),
            Stage(_CLIFF * expected + _NOISE_SECONDS, self._xla),
        ]

    def _stages_with_moments(self) -> list[Stage]:
        """Our kernel competes with the plan without an epilogue, unless the model leaves no doubt."""
        if not self.modelled or (self.gpu.is_modelled_well and self.modelled_plans(1 / _CLOSE_CALL)):
            return []
        return [Stage(0, lambda: self.one_by_one([*self.modelled_plans(_CLOSE_CALL), self._unfused()]))]

    def _stages_with_a_wide_result(self) -> list[Stage]:
        """cuDNN compiles each engine for those at run time, so only the rules' choice competes with ours."""
        own = self.modelled_plans(_WORTH_TIMING_OWN)
        if not own or cost.estimate(self.problem) < _NOISE_SECONDS:
            return []
        return [Stage(0, lambda: [*self.one_by_one(own), Heat("cudnn, by rule", self._rival_by_rule)])]

    def _rival_by_rule(self) -> list[Plan]:
        rivals = (plan for plan in self.by_rule() if plan.backend != "cuda" and self.built(plan))
        return [next(rivals, Plan("xla"))]

    def _heuristic_misses(self, estimates: dict[Form, float]) -> bool:
        """Elsewhere the rules' first choice is within a few per cent of the best."""
        problem = self.problem
        seconds = min(estimates.values())
        narrow = min(problem.group_channels) < FULL_TILE
        if problem.pass_.wide:
            return False
        if forms.kernel_outweighs(problem, min(problem.group_channels)):
            return True
        if min(time - cost.launches(problem, form) for form, time in estimates.items()) < _LEAST_SECONDS:
            return False
        return narrow or seconds < _MOST_PRODUCT_SECONDS or not (is_product(problem) and problem.is_aligned)

    def _is_worth_banding(self) -> bool:
        is_long = (
            self.problem.flops / self.gpu.flops.float32 >= _LEAST_BANDED_LAUNCHES * self.gpu.launch_seconds
        )
        return is_long and bool(forms.banded(self.problem))

    def _fits(self, plan: Plan) -> bool:
        return plan.copied_bytes(self.problem) <= self.problem.options.workspace_limit

    def _unfused(self) -> Plan:
        return dataclasses.replace(self.choose(self.problem.bare()), fused=False)

    def _heat(self, plan: Plan, select: Callable[[list[Plan]], list[Plan]]) -> Heat:
        return Heat(f"{plan}, {select.__name__.strip('_')}", lambda: select(self.configured(plan)))

    def _heats(self) -> list[Heat]:
        problem = self.problem
        if problem.pass_.epilogue:
            heats = self._fused_heats()
        else:
            heats = [heat for form in self._likely_forms() for heat in self._heats_of(form)]
        taps = Plan("cudnn_taps")
        if self._fits(taps) and forms.kernel_outweighs(problem, problem.channels_out):
            heats.insert(1, self._heat(taps, self.precompiled))
        likely = self.modelled_plans()
        most = _MOST_NARROW_CHANNELS * min(2, max(problem.geometry.dilation))
        suits_cudnn = is_half(problem.dtype) and min(problem.group_channels) > most and not self.exhaustive
        others = [
            plan
            for plan in self.modelled_plans(1 if suits_cudnn else _WORTH_TIMING_OWN)
            if plan not in likely
        ]
        others += self.product_kernels() + ([] if self.forced else self.configured(Plan("xla_sums")))
        heats = self._depthwise_heats() + self.one_by_one(likely) + heats + self.one_by_one(others)
        return heats + (self._xla() if self.exhaustive else [])

    def _heats_of(self, form: Form) -> list[Heat]:
        if not is_product(Plan("cudnn", form).problems(self.problem)[-1]):
            return [self._heat(Plan("cudnn", form), self._plausible)]
        backends = ("cudnn_matmul", "cudnn") if self.exhaustive else ("cudnn_matmul",)
        return [self._heat(Plan(backend, form), self._plausible) for backend in backends]

    def _likely_forms(self) -> list[Form]:
        """The model misses some things, so the runner-up and the plain form always stay."""
        problem = self.problem
        unfolded = [form for form in self.ranked if form == (Unfold(),)]  # What it gains is not in the model.
        ranked = [form for form in self.ranked if form not in unfolded]
        slowdown = {form: cost.estimate(problem, form) / cost.estimate(problem, ranked[0]) for form in ranked}
        likely = [
            form
            for rank, form in enumerate(ranked)
            if slowdown[form] < (_HOPELESS if self.exhaustive or rank < 2 else _UNLIKELY)
        ]
        # An earlier heat wins a tie, and a wgrad gets the unfolded input for nothing if fprop has made it.
        ahead = 0 if problem.op == "wgrad" else 1
        likely = (likely[:ahead] + unfolded + likely[ahead:])[: None if self.exhaustive else _AUTO_FORMS]
        return list(dict.fromkeys(likely + [form for form in ranked if not form]))

    def _depthwise_heats(self) -> list[Heat]:
        heats = self.one_by_one(self.depthwise_kernels())
        for form in forms.banded(self.problem) if heats else []:
            heats += self.one_by_one(self.configured(self.bare_plan("cuda", form)))
            heats.append(self._heat(self.bare_plan("cudnn", form), self._plausible))
        return heats

    def _fused_heats(self) -> list[Heat]:
        problem, unfused = self.problem, self._unfused()
        fused = [self.fused_plan()] if () in self.ranked else []
        if unfused.form and problem.op == "fprop" and not problem.pass_.epilogue.moments:
            fused.append(Plan("cudnn", unfused.form))
        return self.one_by_one([unfused]) + [self._heat(plan, self._fused_engines) for plan in fused]

    def _favourites(self) -> list[Heat]:
        likeliest = dict.fromkeys(self.ranked[:1] + [form for form in self.ranked if not form])
        return [self._heat(Plan("cudnn", form), self._compiled_favourites) for form in likeliest]

    def _further_heats(self) -> list[Heat]:
        plain = [self._heat(Plan("cudnn"), self._passed_over)] if () in self.ranked else []
        transposed = Plan("cudnn_channels_first")
        if plain and self.problem.geometry.groups > 1 and self._fits(transposed):
            plain.append(self._heat(transposed, self._plausible))
        return plain + [
            heat
            for form in forms.further(self.problem) + self.ranked[: 2 * _AUTO_FORMS]
            for heat in self._heats_of(form)
        ]

    def _xla(self) -> list[Heat]:
        """XLA tunes each convolution itself, for a second or more. It needs an engine as we do."""
        is_ordinary = self.problem.geometry.taps <= _MOST_ORDINARY_TAPS and () in self.ranked
        return (
            self.one_by_one([Plan("xla")])
            if is_ordinary and not self.forced and self.configured(Plan("cudnn"))
            else []
        )

    def _plausible(self, plans: list[Plan]) -> list[Plan]:
        """Far down cuDNN's list are engines without tensor cores, which take up to 10,000 times the best."""
        is_convolution = plans and plans[0].backend in ("cudnn", "cudnn_channels_first")
        if is_convolution and cost.estimate(self.problem, plans[0].form) >= MOST_SECONDS_FOR_ANY_ENGINE:
            fast = self.on_tensor_cores(plans)
            plans = [
                plan for rank, plan in enumerate(plans) if plan in fast or rank < (1 if fast else FAVOURITES)
            ]
        if not self.exhaustive:
            return self.precompiled(plans)[:_AUTO_ENGINES]
        return plans if self.problem.geometry.taps <= _MOST_ORDINARY_TAPS else self.precompiled(plans)

    def _fused_engines(self, plans: list[Plan]) -> list[Plan]:
        """Those compiled at run time differ by a tenth or so, and each is slow to build."""
        problem = self.problem
        if self.exhaustive:
            return plans
        if not self.is_worth_compiling or any(plan.fused for plan in self.modelled_plans()):
            return self.precompiled(plans)[:FAVOURITES]
        is_narrow = min(problem.group_channels) < FULL_TILE
        is_long = cost.estimate(problem) >= _LEAST_FUSED_SECONDS / (4 if is_narrow else 1)
        return plans[: FAVOURITES if is_long else 1] + self.precompiled(plans)[:FAVOURITES]

    def _compiled(self, plans: list[Plan]) -> list[Plan]:
        """Engines that are compiled at run time, and for which a large kernel's budget has no room."""
        precompiled = self.precompiled(plans) if self.problem.geometry.taps <= _MOST_ORDINARY_TAPS else plans
        return [plan for plan in plans if plan not in precompiled]

    def _compiled_favourites(self, plans: list[Plan]) -> list[Plan]:
        return self._compiled(plans[:FAVOURITES])

    def _passed_over(self, plans: list[Plan]) -> list[Plan]:
        return (
            self._compiled(plans)[: 2 * FAVOURITES]
            + self.precompiled(plans)[:FAVOURITES]
            + self.precompiled(self.on_tensor_cores(plans))
        )
