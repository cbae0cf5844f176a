"""Every back end, by its name in the tuning cache."""

from collections.abc import Sequence
from typing import Any

from .._passes.base import Pass
from .cuda import OwnKernels
from .cudnn.channels_first import ChannelsFirst
from .cudnn.conv import Convolution
from .cudnn.matmul import Product
from .cudnn.norm import WholeNorm
from .cudnn.taps import TapProducts
from .protocol import Backend, Runner
from .sums import Sums


class Xla(Backend):
    """Compiles a pass's twin."""

    name = route = "xla"

    def configurations(self, pass_: Pass, operands: Sequence[Any]) -> list[str]:
        return [""]

    def workspace(self, pass_: Pass, operands: Sequence[Any], configuration: str, limit: int) -> int:
        return 0

    def runner(self, pass_: Pass, operands: Sequence[Any], configuration: str, workspace: int) -> Runner:
        return pass_.twin


BACKENDS: dict[str, Backend] = {
    backend.name: backend
    for backend in (
        Convolution(),
        ChannelsFirst(),
        Product(),
        TapProducts(),
        WholeNorm(),
        OwnKernels(),
        Sums(),
        Xla(),
    )
}
