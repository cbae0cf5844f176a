"""How our kernels' threads cover a matrix whose columns are channels: `Tiling` in cpp/kernels/launch.h."""

from typing import Any, NamedTuple

import numpy as np

from ..._base.errors import UnsupportedError
from ..._passes.activations import NAMES, Activation
from .. import hardware

BLOCK_THREADS = 256
RESIDENT_BLOCKS = 2  # Per core, as the kernels' launch bounds have it.
MOST_BLOCKS = 65535
_CORES_WITHOUT_A_DEVICE = 132
_SECTOR_BYTES = 32


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Route(NamedTuple):
    name: str
    run: Any
    engine: str
    workspace: int


class Tiling(NamedTuple):
    columns: int
    width: int
    lanes: int

    @classmethod
    def of(cls, columns: int, itemsize: int, access_bytes: int, most_lanes: int) -> "Tiling":
        """Wide accesses if the columns allow them, and whole sectors with the fewest idle threads."""
        wide = access_bytes // itemsize
        width = 1 if columns % wide else wide
        vectors = columns // width
        if vectors <= most_lanes:
            return cls(columns, width, vectors)

        def busy(lanes: int) -> float:
            return vectors / ceil_div(vectors, lanes) * (BLOCK_THREADS // lanes)

        whole_sectors = [
            n for n in range(most_lanes, most_lanes // 3, -1) if n * width * itemsize % _SECTOR_BYTES == 0
        ]
        return cls(columns, width, max(whole_sectors, key=busy))

    @property
    def block_rows(self) -> int:
        return BLOCK_THREADS // self.lanes

    def blocks_in(self, waves: float) -> int:
        """The blocks along the rows that fill the GPU this many times over."""
        gpu = hardware.gpu()
        resident = (gpu.cores if gpu else _CORES_WITHOUT_A_DEVICE) * RESIDENT_BLOCKS
        return min(
            MOST_BLOCKS, max(1, int(waves * resident) // ceil_div(self.columns // self.width, self.lanes))
        )

    def attributes(self, blocks: int, activation: Activation) -> dict[str, Any]:
        counts = {
            "width": self.width,
            "lanes": self.lanes,
            "blocks": blocks,
            "activation": NAMES.index(activation.name),
        }
        return {name: np.int64(count) for name, count in counts.items()} | {
            "alpha": np.float64(activation.alpha)
        }


def parts_within(limit: int, parts: int, part_bytes: int) -> int:
    """As many of a reduction's partial results as the workspace limit holds."""
    if part_bytes > limit:
        raise UnsupportedError(f"the kernel needs a workspace of {part_bytes} bytes, over workspace_limit_mb")
    return min(parts, limit // part_bytes)
