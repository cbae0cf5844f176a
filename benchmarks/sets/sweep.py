"""A seeded sweep for cliffs: layers of many kinds of model, with odd sizes, in three types."""

import math
import random
from collections.abc import Callable
from dataclasses import replace

from benchmarks.problems import Conv, floor_ms
from benchmarks.sets.unseen import named_layer

LAYERS = 210
# Of a layer with its gradients on an H100. Less is mostly launches, and more is slow to time.
_LEAST_MS, _MOST_MS = 0.02, 0.4


def _vocoder(rng: random.Random) -> Conv:
    width = rng.choice([32, 48, 64, 96, 128, 192, 256, 384, 512])
    length = rng.randint(2**15, 2**18) // width
    if rng.random() < 0.25:
        stride = rng.choice([2, 3, 4, 5, 8])
        return named_layer("vocoder", 8, (length,), width, width // 2, 2 * stride, stride, transposed=True)
    k, dilation = rng.choice([3, 5, 7, 11]), rng.choice([1, 2, 3, 5, 6, 12])
    return named_layer("vocoder", 8, (length,), width, width, k, dilation=dilation)


def _codec(rng: random.Random) -> Conv:
    width, stride = rng.choice([16, 32, 64, 96, 128, 256, 512]), rng.choice([2, 4, 5, 8])
    size = (rng.randint(2**17, 2**19) // width,)
    if rng.random() < 0.5:
        return named_layer("codec", 4, size, width, 2 * width, 2 * stride, stride)
    return named_layer("codec", 4, size, width, width, 7, dilation=rng.choice([1, 3, 9]))


def _speech(rng: random.Random) -> Conv:
    width, size = rng.choice([144, 256, 384, 512, 768, 1024]), (rng.randint(200, 1500),)
    return rng.choice(
        [
            named_layer("speech", 8, size, 80, width, 3),
            named_layer("speech", 8, size, width, width, rng.choice([2, 3]), 2),
            named_layer("speech", 8, size, width, width, rng.choice([9, 15, 31]), groups=width),
            named_layer("speech", 8, size, width, width, rng.choice([19, 41]), groups=16),
            named_layer("speech", 8, (size[0] // 4, 39), width, width, 3, 2),
        ]
    )


def _video(rng: random.Random) -> Conv:
    width, side = rng.choice([24, 32, 54, 64, 96, 128, 256]), rng.randint(13, 57)
    size = rng.choice([4, 8, 9, 16, 17]), side, side
    return rng.choice(
        [
            named_layer("video", 2, size, width, width, 3),
            named_layer("video", 2, size, width, 2 * width, 3, 2),
            named_layer("video", 2, size, width, width, 3, groups=width),
            named_layer("video", 2, size, 3, width, rng.choice([3, 5]), 2),
        ]
    )


def _segmentation(rng: random.Random) -> Conv:
    width = rng.choice([18, 32, 48, 64, 128, 256, 512])
    size = rng.choice([33, 41, 65, 97, 129]), rng.choice([33, 45, 65, 81, 129])
    return rng.choice(
        [
            named_layer("segmentation", 4, size, width, width, 3, dilation=rng.choice([1, 2, 4, 6, 12, 18])),
            named_layer("segmentation", 4, size, width, rng.choice([1, 2, 19, 21, 150]), rng.choice([1, 3])),
            named_layer("segmentation", 4, size, width, width // 2, rng.choice([2, 4]), 2, transposed=True),
        ]
    )


def _grouped(rng: random.Random) -> Conv:
    groups, each, side = (
        rng.choice([2, 3, 4, 8, 32]),
        rng.choice([4, 8, 16, 24, 40, 56, 112]),
        rng.randint(7, 57),
    )
    k, stride = rng.choice([(1, 1), (3, 1), (3, 1), (3, 2)])
    return named_layer("grouped", 16, (side, side), groups * each, groups * each, k, stride, groups)


def _reinforcement(rng: random.Random) -> Conv:
    side, features = rng.choice([9, 11, 20, 21, 42, 64, 84]), rng.choice([16, 32, 48, 64])
    k, stride = rng.choice([(8, 4), (4, 2), (3, 1), (5, 1), (5, 2)])
    return named_layer("agent", 128, (side, side), rng.choice([1, 3, 4, 12, 16, 32, 64]), features, k, stride)


_FAMILIES: list[Callable[[random.Random], Conv]] = [
    _vocoder,
    _codec,
    _speech,
    _video,
    _segmentation,
    _grouped,
    _reinforcement,
]


def draw(seed: int) -> list[Conv]:
    rng, layers = random.Random(seed), dict[str, Conv]()
    while len(layers) < LAYERS:
        layer = _FAMILIES[len(layers) % len(_FAMILIES)](rng)
        dtype, batch = (
            rng.choice(["bfloat16", "float16", "float32"]),
            layer.batch * rng.choice([1, 2, 3, 4]) + rng.randint(0, 1),
        )
        layer = replace(layer, name=f"{layer.name} n{batch} {dtype}", dtype=dtype, batch=batch)
        if math.prod(layer.output.shape) > 0 and _LEAST_MS < floor_ms(layer, 798, 3.0) < _MOST_MS:
            layers[layer.name] = layer
    return list(layers.values())
