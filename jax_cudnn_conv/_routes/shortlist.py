"""Which problems are timed, and with which candidates. Each candidate costs a compilation."""

import math
from collections.abc import Iterable

from . import cudnn_matmul, forms
from .candidates import Candidates
from .forms import Form
from .pixel_blocks import PixelBlocks
from .plan import Plan
from .problem import Problem
from .rewrites import AsFprop

# A shorter pass is mostly its launch, and a longer one takes too long to time.
_LEAST_SECONDS, _MOST_SECONDS = 7.5e-6, 0.02
_LEAST_FUSED_SECONDS = 8e-5  # Fused engines differ by a tenth or so, and each is slow to build.
_UNLIKELY, _HOPELESS = 2.5, 8  # Times the best form's estimate.
_PROMISING = 1.5
_AUTO_FORMS = 4
# With a larger kernel candidates are slow to compile, and some of those that XLA would try take minutes.
_MOST_ORDINARY_TAPS = 125


def budget_seconds(problem: Problem) -> float:
    if problem.geometry.taps > _MOST_ORDINARY_TAPS:
        return 1.5
    return 8.0 if problem.options.search == "exhaustive" else 4.0


def _heuristic_misses(problem: Problem, estimates: dict[Form, float]) -> bool:
    """Elsewhere the rules' first choice is within a few per cent of the best."""
    seconds, epilogue = min(estimates.values()), problem.step.epilogue
    narrow = min(problem.group_channels) < forms.FULL_TILE
    if seconds < _LEAST_SECONDS or problem.step.wide:
        return False
    if epilogue.moments:  # They cost cuDNN's epilogue about as much as our own pass over the result.
        return False
    if epilogue:
        return seconds >= _LEAST_FUSED_SECONDS / (4 if narrow else 1)
    rewritten = [time for form, time in estimates.items() if form not in ((), (AsFprop(),))]
    if narrow or min(rewritten, default=math.inf) < _PROMISING * estimates.get((), math.inf):
        return True
    return problem.dtype.itemsize > 2 and not cudnn_matmul.applies(problem)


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
    folds = problem.op == "fprop" and not problem.step.epilogue.moments
    direct = candidates.fused() if () in ranked else []
    folded = candidates.engines(Plan("cudnn", blocks[0])) if folds and blocks else []
    return [direct, folded] if problem.options.search == "exhaustive" else [direct[:3], folded[:2]]


def _bare(candidates: Candidates, ranked: list[Form]) -> list[list[Plan]]:
    problem = candidates.problem
    if problem.options.search == "exhaustive":
        return [kind(form) for form in ranked for kind in (candidates.products, candidates.convolutions)]

    def few(form: Form) -> list[Plan]:
        if products := candidates.precompiled(candidates.products(form)):
            return products[:1]
        # cuDNN ranks engines well, except for float32 and for a rewritten wgrad.
        count = (2 if problem.op == "wgrad" else 1) if form else (5 if problem.dtype.itemsize > 2 else 2)
        return candidates.precompiled(candidates.convolutions(form))[:count]

    return [few(form) for rank, form in enumerate(ranked) if rank < _AUTO_FORMS or not form]


def _in_turns(lists: Iterable[list[Plan]]) -> list[Plan]:
    """The first of each list, then the second of each, and so on."""
    ranked = [(rank, plan) for plans in lists for rank, plan in enumerate(plans)]
    return [plan for _, plan in sorted(ranked, key=lambda pair: pair[0])]


def to_time(candidates: Candidates, unfused: Plan | None) -> list[Plan]:
    """Likeliest first, since the budget may end the search. `unfused` is the best without the epilogue."""
    problem, search = candidates.problem, candidates.problem.options.search
    ranked = forms.ranked(problem.bare())
    slowdown = {form: forms.estimate(problem, form) / forms.estimate(problem, ranked[0]) for form in ranked}
    # The model misses some things, such as too few outputs to fill the GPU, so the runner-up is tried too.
    ranked = [
        form
        for rank, form in enumerate(ranked)
        if slowdown[form] < (_HOPELESS if search == "exhaustive" or rank < 2 else _UNLIKELY)
    ]
    lists = [[unfused], *_fused(candidates, ranked)] if unfused else _bare(candidates, ranked)
    # XLA tunes each convolution itself, over the same engines, for a second or more.
    xla = search == "exhaustive" and not candidates.forced
    if xla and () in ranked and problem.geometry.taps <= _MOST_ORDINARY_TAPS:
        lists.append([Plan("xla")])
    return _in_turns([candidates.own_kernel(), *lists])
