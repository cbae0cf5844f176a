"""What every back end answers. `operands` have a shape and a dtype, in the order of `pass_.operands()`."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from jax import Array

Runner = Callable[..., list[Array]]


class Backend(abc.ABC):
    """Runs passes on one device. The first three methods are all that a new back end needs."""

    name: ClassVar[str]  # In the tuning cache.
    route: ClassVar[str]  # What `implementation` and `explain` call it.

    @abc.abstractmethod
    def configurations(self, pass_: Any, operands: Sequence[Any]) -> list[str]:
        """The ways to run the pass, the default first. Raises UnsupportedError if there is none."""

    @abc.abstractmethod
    def workspace(self, pass_: Any, operands: Sequence[Any], configuration: str, limit: int) -> int:
        """Builds what is needed, and returns its bytes. Raises UnsupportedError if they exceed the limit."""

    @abc.abstractmethod
    def runner(self, pass_: Any, operands: Sequence[Any], configuration: str, workspace: int) -> Runner:
        """The pass as a function of its operands."""

    def applies(self, pass_: Any, operands: Sequence[Any]) -> bool:
        """Whether to ask for configurations at all. This must be quick, and must need no GPU."""
        return True

    def slow_to_build(self, pass_: Any, operands: Sequence[Any]) -> set[str]:
        """The configurations that are compiled at run time, which takes a second or two."""
        return set()

    def on_tensor_cores(self, pass_: Any, operands: Sequence[Any]) -> set[str]:
        """The configurations that are known to use tensor cores."""
        return set()

    def scratch_bytes(self, pass_: Any, operands: Sequence[Any]) -> int:
        """Temporary arrays beside the workspace."""
        return 0

    def stopwatch(self, pass_: Any, operands: Sequence[Any], workspace: int, delay: int) -> Runner | None:
        """One function that times any configuration, which saves compiling a program for each.

        It takes the configuration's name as bytes, and the operands. It waits for `delay` nanoseconds, and
        gives the clock's readings before and after, and the first result.
        """
        return None

    def forget(self, pass_: Any, operands: Sequence[Any], configuration: str) -> None:
        """Frees what `workspace` built, for a configuration that is not wanted after all."""
        return None
