"""Layers of four published models, from which a seed draws shapes that nothing was tuned for."""

import random
from dataclasses import replace
from functools import partial
from itertools import pairwise

from benchmarks.problems import Conv, Shape

PER_MODEL = 5


def named_layer(
    model: str,
    batch: int,
    size: Shape,
    cin: int,
    cout: int,
    k: int,
    stride: int = 1,
    groups: int = 1,
    dilation: int = 1,
    transposed: bool = False,
) -> Conv:
    kind = "T " if transposed else "dw " if groups == cin > 1 else f"g{groups} " if groups > 1 else ""
    window = f"k{k}" + f"/{stride}" * (stride > 1) + f" d{dilation}" * (dilation > 1)
    name = f"{model} {kind}{window} {cin}>{cout} @{'x'.join(map(str, size))}"
    conv = Conv(name, batch, size, cin, cout, k, stride, groups, dilation, transposed)
    return replace(conv, xla_seconds=15) if transposed and len(size) == 3 else conv


def convnext() -> list[Conv]:
    """ConvNeXt-XL at 384 pixels. Its pointwise layers are matrix products, so they are left out."""
    layer = partial(named_layer, "ConvNeXt", 16)
    stages = (96, 256), (48, 512), (24, 1024), (12, 2048)
    return [
        layer((384, 384), 3, 256, 4, 4),
        *(layer((side, side), width, width, 7, groups=width) for side, width in stages),
        *(layer((side, side), width, 2 * width, 2, 2) for side, width in stages[:-1]),
    ]


def efficientnet() -> list[Conv]:
    """EfficientNet-B5 at 456 pixels: the stem, and the first block of each stage that expands."""
    layer = partial(named_layer, "EfficientNet", 32)
    layers = [layer((456, 456), 3, 48, 3, 2)]
    side, width = 228, 24
    for features, k, stride in (40, 3, 2), (64, 5, 2), (128, 3, 2), (176, 5, 1), (304, 5, 2), (512, 3, 1):
        wide = 6 * width
        layers.append(layer((side, side), width, wide, 1))
        layers.append(layer((side, side), wide, wide, k, stride, groups=wide))
        side, width = -(-side // stride), features
        layers.append(layer((side, side), wide, width, 1))
    return layers


def hifi_gan() -> list[Conv]:
    """HiFi-GAN V2's generator on 16 segments of 8,192 samples: a residual layer of each size per stage."""
    layer = partial(named_layer, "HiFi-GAN", 16)
    layers = [layer((32,), 80, 128, 7)]
    length, width = 32, 128
    for stride in (8, 8, 2, 2):
        layers.append(layer((length,), width, width // 2, 2 * stride, stride, transposed=True))
        length, width = length * stride, width // 2
        layers += [layer((length,), width, width, k, dilation=d) for k, d in ((3, 1), (7, 3), (11, 5))]
    return layers


def nnu_net() -> list[Conv]:
    """nnU-Net's full-resolution 3D U-Net on two patches of 96x160x160 voxels, with two modalities."""
    layer, patch = partial(named_layer, "nnU-Net", 2), (96, 160, 160)
    layers = [layer(patch, 2, 32, 3)]
    widths = 32, 64, 128, 256, 320, 320
    for level, (upper, lower) in enumerate(pairwise(widths)):
        fine, coarse = (tuple(side >> halvings for side in patch) for halvings in (level, level + 1))
        layers += [layer(fine, upper, lower, 3, 2), layer(coarse, lower, lower, 3)]
        layers += [layer(fine, 2 * upper, upper, 3), layer(coarse, lower, upper, 2, 2, transposed=True)]
    return layers


def draw(seed: int) -> list[Conv]:
    rng = random.Random(seed)
    models = convnext, efficientnet, hifi_gan, nnu_net
    return [layer for model in models for layer in rng.sample(model(), PER_MODEL)]
