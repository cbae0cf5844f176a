"""Marks a program's equations with what was decided about them, for `explain` and for profilers.

The marks are named scopes. Unlike a log, they survive `jit`'s cache and follow a layer into its gradient.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

import jax

WHOLE_FUNCTION = "all but convolutions"
LONE_CONVOLUTION = "lone convolution"
# The reasons for which `explain` knows a remedy.
PLAIN_FUNCTION = "accelerate fuses nothing in a plain function, which takes fuse or a wrapped model"
WIDER_RESULT = "its result is wider than its input"
ANOTHER_USE = "a value inside it has another use"

Scope = Callable[[], contextlib.AbstractContextManager[None]]

_MIXED_PRECISION = "jcc[mixed precision]"
_serial_numbers = itertools.count()
_TRANSFORMATION = re.compile(r"\w+\(|\)")
_PATTERN = re.compile(r"jcc\[(fused|left); ([^;\]]*); ([^;\]]*); (\d+)\]")


class Label(NamedTuple):
    is_fused: bool
    what: str  # Such as "conv, batch norm, relu".
    detail: str  # The strategy that runs it, or the reason why it is left to XLA.
    serial: int  # Tells equal layers apart.


def fused(what: str, strategy: str) -> contextlib.AbstractContextManager[None]:
    return jax.named_scope(f"jcc[fused; {what}; {strategy}; {next(_serial_numbers)}]")


def left_to_xla(what: str, reason: str) -> contextlib.AbstractContextManager[None]:
    return for_one_leftover(what, reason)()


def for_one_leftover(what: str, reason: str) -> Scope:
    """All that runs in this scope counts as one layer, however often the scope is entered."""
    return functools.partial(jax.named_scope, f"jcc[left; {what}; {reason}; {next(_serial_numbers)}]")


def mixed_precision() -> contextlib.AbstractContextManager[None]:
    return jax.named_scope(_MIXED_PRECISION)


def is_mixed_precision(scope: str) -> bool:
    return scope.rstrip(")").endswith(_MIXED_PRECISION)


def layer_of(scope: str) -> str:
    """The model's own names. It ends at the first chain, inside which a backward pass repeats them."""
    names = _PATTERN.sub("", scope.partition("jcc[fused;")[0]).replace(_MIXED_PRECISION, "")
    return "/".join(filter(None, _TRANSFORMATION.sub("", names).split("/")))


def in_scope(scope: str) -> list[Label]:
    """The labels in an equation's name stack, the outermost first."""
    found = _PATTERN.findall(scope)
    return [Label(kind == "fused", what, detail, int(serial)) for kind, what, detail, serial in found]
