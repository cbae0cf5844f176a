"""Networks with batch norm, which can also be rewritten with this package's layers."""

from collections.abc import Sequence

from benchmarks.models.layers import Layers, Tensor


def resnet50(layers: Layers, x: Tensor) -> Tensor:
    x = layers.max_pool(layers.conv_norm(x, 64, 7, 2, activation="relu"), 3, 2)
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            width, stride = 64 << stage, 2 if stage and not block else 1
            y = layers.conv_norm(x, width, 1, activation="relu")
            y = layers.conv_norm(y, width, 3, stride, activation="relu")
            skip = x if block else layers.conv_norm(x, 4 * width, 1, stride)
            x = layers.conv_norm(y, 4 * width, 1, activation="relu", residual=skip)
    return layers.classify(x)


def mobilenet_v2(layers: Layers, x: Tensor) -> Tensor:
    x, width = layers.conv_norm(x, 32, 3, 2, activation="relu6"), 32
    stages = (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2)
    for expansion, features, blocks, stride in (*stages, (6, 320, 1, 1)):
        for block in range(blocks):
            wide = expansion * width
            y = x if expansion == 1 else layers.conv_norm(x, wide, 1, activation="relu6")
            y = layers.conv_norm(y, wide, 3, 1 if block else stride, groups=wide, activation="relu6")
            x, width = layers.conv_norm(y, features, 1, residual=x if block else None), features
    return layers.classify(layers.conv_norm(x, 1280, 1, activation="relu6"))


def unet(layers: Layers, x: Tensor, widths: Sequence[int]) -> Tensor:
    def block(x: Tensor, width: int, stride: int = 1) -> Tensor:
        x = layers.conv_norm(x, width, 3, stride, activation="leaky_relu")
        return layers.conv_norm(x, width, 3, activation="leaky_relu")

    skips = []
    for level, width in enumerate(widths):
        x = block(x, width, 2 if level else 1)
        skips.append(x)
    for width, skip in zip(widths[-2::-1], skips[-2::-1]):
        x = block(layers.concatenate(layers.conv_transpose(x, width, 2, 2, bias=False), skip), width)
    return layers.conv(x, 4, 1, bias=False)


def dcgan_generator(layers: Layers, x: Tensor) -> Tensor:
    for width in (512, 256, 128, 64):
        x = layers.batch_norm(layers.conv_transpose(x, width, 4, 2, bias=False), "relu")
    return layers.conv_transpose(x, 3, 4, 2, bias=False)


def plain_blocks(layers: Layers, x: Tensor, blocks: int, width: int) -> Tensor:
    for _ in range(blocks):
        x = layers.conv_norm(x, width, 3, activation="leaky_relu")
    return x
