"""Networks with other norms or none, for classification, diffusion, segmentation, agents and speech."""

from benchmarks.models.layers import CLASSES, Layers, Tensor


def convnext_t(layers: Layers, x: Tensor) -> Tensor:
    for stage, (width, blocks) in enumerate(((96, 3), (192, 3), (384, 9), (768, 3))):
        if stage:
            x = layers.conv(layers.norm(x, "layer"), width, 2, 2)
        else:
            x = layers.norm(layers.conv(x, width, 4, 4), "layer")
        for _ in range(blocks):
            y = layers.norm(layers.conv(x, width, 7, groups=width), "layer")
            y = layers.activate(layers.dense(y, 4 * width), "gelu")
            x = x + layers.gain(layers.dense(y, width))
    return layers.dense(layers.norm(layers.mean(x), "layer"), CLASSES)


def efficientnet_b0(layers: Layers, x: Tensor) -> Tensor:
    x, width = layers.conv_norm(x, 32, 3, 2, activation="silu"), 32
    stages = (1, 16, 1, 1, 3), (6, 24, 2, 2, 3), (6, 40, 2, 2, 5), (6, 80, 3, 2, 3), (6, 112, 3, 1, 5)
    for expansion, features, blocks, stride, k in (*stages, (6, 192, 4, 2, 5), (6, 320, 1, 1, 3)):
        for block in range(blocks):
            wide = expansion * width
            y = x if expansion == 1 else layers.conv_norm(x, wide, 1, activation="silu")
            y = layers.conv_norm(y, wide, k, 1 if block else stride, groups=wide, activation="silu")
            squeezed = layers.activate(layers.dense(layers.mean(y), width // 4), "silu")
            y = y * layers.activate(layers.dense(squeezed, wide), "sigmoid")
            x, width = layers.conv_norm(y, features, 1, residual=x if block else None), features
    return layers.classify(layers.conv_norm(x, 1280, 1, activation="silu"))


def _normalised_conv(layers: Layers, x: Tensor, features: int) -> Tensor:
    return layers.conv(layers.activate(layers.norm(x, "group"), "silu"), features, 3)


def _diffusion_block(layers: Layers, x: Tensor, width: int, features: int, time: Tensor = None) -> Tensor:
    y = _normalised_conv(layers, x, features)
    y = _normalised_conv(layers, y if time is None else y + layers.dense(time, features), features)
    return y + (x if width == features else layers.conv(x, features, 1))


def vae_decoder(layers: Layers, x: Tensor) -> Tensor:
    """Stable Diffusion's, without its one attention layer."""
    x, width = layers.conv(x, 512, 3), 512
    for level, (features, blocks) in enumerate(((512, 5), (512, 3), (256, 3), (128, 3))):
        for _ in range(blocks):
            x, width = _diffusion_block(layers, x, width, features), features
        x = layers.conv(layers.upsample(x), width, 3) if level < 3 else x
    return _normalised_conv(layers, x, 3)


def ddpm_unet(layers: Layers, x: Tensor) -> Tensor:
    """Without attention. The image's mean stands in for the time step."""
    time = layers.activate(layers.dense(layers.mean(x), 512), "silu")
    x, width, widths = layers.conv(x, 128, 3), 128, (128, 256, 256, 256)
    skips = [(x, width)]
    for level, features in enumerate(widths):
        for _ in range(2):
            x, width = _diffusion_block(layers, x, width, features, time), features
            skips.append((x, width))
        if level < 3:
            x = layers.conv(x, width, 3, 2)
            skips.append((x, width))
    for level, features in enumerate(widths[::-1]):
        for _ in range(3):
            skip, added = skips.pop()
            x, width = (
                _diffusion_block(layers, layers.concatenate(x, skip), width + added, features, time),
                features,
            )
        x = layers.conv(layers.upsample(x), width, 3) if level < 3 else x
    return _normalised_conv(layers, x, 3)


def nnunet3d(layers: Layers, x: Tensor) -> Tensor:
    def block(x: Tensor, width: int, first_stride: int = 1) -> Tensor:
        for stride in (first_stride, 1):
            x = layers.activate(layers.norm(layers.conv(x, width, 3, stride), "instance"), "leaky_relu")
        return x

    widths, skips = (32, 64, 128, 256, 320), []
    for level, width in enumerate(widths):
        x = block(x, width, 2 if level else 1)
        skips.append(x)
    for width, skip in zip(widths[-2::-1], skips[-2::-1]):
        x = block(layers.concatenate(layers.conv_transpose(x, width, 2, 2), skip), width)
    return layers.conv(x, 4, 1)


def impala(layers: Layers, x: Tensor) -> Tensor:
    """The usual encoder of reinforcement learning from pixels."""
    for width in (16, 32, 32):
        x = layers.max_pool(layers.conv(x, width, 3), 3, 2)
        for _ in range(2):
            y = layers.conv(layers.activate(x, "relu"), width, 3)
            x = x + layers.conv(layers.activate(y, "relu"), width, 3)
    return layers.dense(layers.mean(layers.activate(x, "relu")), 256)


def dreamer(layers: Layers, x: Tensor) -> Tensor:
    """A world model's image encoder and decoder, after DreamerV3."""
    for width in (32, 48, 64, 64):
        x = layers.activate(layers.norm(layers.max_pool(layers.conv(x, width, 5), 2, 2), "rms"), "gelu")
    for width in (64, 48, 32):
        x = layers.activate(layers.norm(layers.conv(layers.upsample(x), width, 5), "rms"), "gelu")
    return layers.conv(layers.upsample(x), 3, 5)


def hifigan_g(layers: Layers, x: Tensor) -> Tensor:
    x = layers.conv(x, 512, 7)
    for width, stride in (256, 8), (128, 8), (64, 2), (32, 2):
        x, branches = layers.conv_transpose(layers.activate(x, "leaky_relu"), width, 2 * stride, stride), []
        for k in (3, 7, 11):
            y = x
            for dilation in (1, 3, 5):
                z = layers.conv(layers.activate(y, "leaky_relu"), width, k, dilation=dilation)
                y = y + layers.conv(layers.activate(z, "leaky_relu"), width, k)
            branches.append(y)
        x = (branches[0] + branches[1] + branches[2]) / 3
    return layers.activate(layers.conv(layers.activate(x, "leaky_relu"), 1, 7), "tanh")
