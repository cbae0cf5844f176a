"""Which problems are timed, and with which candidates."""

import math

from .._backends.cudnn import cudnn_matmul
from .._passes.problem import Problem
from .._rewrites.pixel_blocks import PixelBlocks
from .._rewrites.unfold import Unfold
from . import forms
from .candidates import Candidates
from .forms import Form
from .plan import Plan

# A pass with less work is mostly its launch, and a longer one takes too long to time.
_LEAST_SECONDS, _MOST_SECONDS = 1e-6, 0.02
_LEAST_FUSED_SECONDS = 8e-5  # Fused engines differ by a tenth or so, and each is slow to build.
_MOST_PRODUCT_SECONDS = 7e-5  # A longer matrix product fills the GPU with any of its kernels.
_MOST_SECONDS_FOR_ANY_ENGINE = 1e-5
_UNLIKELY, _HOPELESS = 2.5, 8  # Times the best form's estimate.
_AUTO_FORMS, _AUTO_ENGINES, _AUTO_FUSED_ENGINES = 4, 10, 3
# With a larger kernel candidates are slow to compile, and some of those that XLA would try take minutes.
_MOST_ORDINARY_TAPS = 125


def budget_seconds(problem: Problem) -> float:
    if problem.geometry.taps > _MOST_ORDINARY_TAPS:
        return 1.5
    return 8.0 if problem.options.search == "exhaustive" else 4.0


def _heuristic_misses(problem: Problem, estimates: dict[Form, float]) -> bool:
    """Elsewhere the rules' first choice is within a few per cent of the best."""
    seconds, epilogue = min(estimates.values()), problem.pass_.epilogue
    narrow = min(problem.group_channels) < forms.FULL_TILE
    # Moments cost cuDNN's epilogue about as much as our own pass, and a wide product's chunks fill the GPU.
    if epilogue.moments or problem.pass_.wide:
        return False
    if epilogue:
        return seconds >= _LEAST_FUSED_SECONDS / (4 if narrow else 1)
    if forms.kernel_outweighs(problem, min(problem.group_channels)):
        return True
    if min(time - forms.launch_seconds(form) for form, time in estimates.items()) < _LEAST_SECONDS:
        return False
    return narrow or seconds < _MOST_PRODUCT_SECONDS or not cudnn_matmul.applies(problem)


def worth_timing(candidates: Candidates) -> bool:
    problem = candidates.problem
    estimates = {form: forms.estimate(problem, form) for form in forms.ranked(problem.bare())}
    if candidates.forced == "cuda" or min(estimates.values(), default=math.inf) >= _MOST_SECONDS:
        return False
    if problem.options.search == "exhaustive":
        return True
    return Plan("cuda") not in candidates.own_kernel() and _heuristic_misses(problem, estimates)


def _fused(candidates: Candidates, ranked: list[Form]) -> list[list[Plan]]:
    problem = candidates.problem
    blocks = [form for form in ranked if len(form) == 1 and isinstance(form[0], PixelBlocks)]
    folds = problem.op == "fprop" and not problem.pass_.epilogue.moments
    direct = candidates.fused() if () in ranked else []
    folded = candidates.engines(Plan("cudnn", blocks[0])) if folds and blocks else []
    if problem.options.search == "exhaustive":
        return [direct, folded]
    return [direct[:_AUTO_FUSED_ENGINES], folded[: _AUTO_FUSED_ENGINES - 1]]


def _convolutions(candidates: Candidates, form: Form) -> list[Plan]:
    """Far down cuDNN's list are engines without tensor cores, which take up to 10,000 times the best."""
    plans = candidates.convolutions(form)
    if forms.estimate(candidates.problem, form) < _MOST_SECONDS_FOR_ANY_ENGINE:
        return plans
    fast = candidates.on_tensor_cores(plans)
    return [plan for rank, plan in enumerate(plans) if plan in fast or rank < (1 if fast else 5)]


def _bare(candidates: Candidates, ranked: list[Form]) -> list[list[Plan]]:
    problem = candidates.problem
    if problem.options.search == "exhaustive":
        every = [
            heat for form in ranked for heat in (candidates.products(form), _convolutions(candidates, form))
        ]
        # A large kernel's budget has no room for engines that compile at run time.
        return (
            every
            if problem.geometry.taps <= _MOST_ORDINARY_TAPS
            else list(map(candidates.precompiled, every))
        )

    def few(form: Form) -> list[Plan]:
        plans = candidates.precompiled(candidates.products(form))
        return (plans or candidates.precompiled(_convolutions(candidates, form)))[:_AUTO_ENGINES]

    return [few(form) for rank, form in enumerate(ranked) if rank < _AUTO_FORMS or not form]


def heats(candidates: Candidates, unfused: Plan | None) -> list[list[Plan]]:
    """Lists of plans that differ only in their engine. Likeliest first, since the budget may end the search.

    `unfused` is the best plan without the epilogue.
    """
    problem, search = candidates.problem, candidates.problem.options.search
    ranked = forms.ranked(problem.bare())
    unfolded = [form for form in ranked if form == (Unfold(),)]  # What it gains is not in the model.
    ranked = [form for form in ranked if form not in unfolded]
    slowdown = {form: forms.estimate(problem, form) / forms.estimate(problem, ranked[0]) for form in ranked}
    # The model misses some things, such as too few outputs to fill the GPU, so the runner-up is tried too.
    ranked = [
        form
        for rank, form in enumerate(ranked)
        if slowdown[form] < (_HOPELESS if search == "exhaustive" or rank < 2 else _UNLIKELY)
    ]
    # An earlier heat wins a tie, and a wgrad gets the unfolded input for nothing if fprop has made it.
    ahead = 0 if problem.op == "wgrad" else 1
    lists = (
        [[unfused], *_fused(candidates, ranked)]
        if unfused
        else _bare(candidates, ranked[:ahead] + unfolded + ranked[ahead:])
    )
    if forms.kernel_outweighs(problem, problem.channels_out):
        lists.insert(1, candidates.precompiled(candidates.by_taps()))
    # XLA tunes each convolution itself, over the same engines, for a second or more.
    xla = search == "exhaustive" and not candidates.forced
    if xla and () in ranked and problem.geometry.taps <= _MOST_ORDINARY_TAPS:
        lists.append([Plan("xla")])
    return [plans for plans in (candidates.own_kernel(), *lists) if plans]
