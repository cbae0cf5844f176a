"""Every rewrite, by its name in the tuning cache."""

from .base import Rewrite
from .channels import MergeGroups, PadChannels, RepeatChannels
from .pixel_blocks import PixelBlocks
from .space import AsFprop, ExplicitPadding
from .unfold import Unfold

Form = tuple[Rewrite, ...]  # The outermost first.

REWRITES: dict[str, type[Rewrite]] = {
    rewrite.name: rewrite
    for rewrite in (AsFprop, ExplicitPadding, MergeGroups, PadChannels, PixelBlocks, RepeatChannels, Unfold)
}
