"""Every rewrite, by its name in the tuning cache."""

from .bands import Bands
from .base import Rewrite
from .channels import MergeGroups, PadChannels, RepeatChannels, WidenGroups
from .pixel_blocks import PixelBlocks
from .space import AsColumn, AsFprop, ExplicitPadding, PhasesToBatch
from .unfold import Unfold

Form = tuple[Rewrite, ...]  # The outermost first.

REWRITES: dict[str, type[Rewrite]] = {
    rewrite.name: rewrite
    for rewrite in (
        AsColumn,
        AsFprop,
        Bands,
        ExplicitPadding,
        MergeGroups,
        PadChannels,
        PhasesToBatch,
        PixelBlocks,
        RepeatChannels,
        Unfold,
        WidenGroups,
    )
}
