"""Classifies a photograph with timm's ResNet weights, in this package's layers and in stock Flax's.

python -m examples.resnet [PHOTOGRAPH] [--model timm/resnet50.a1_in1k]
"""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import linen as nn
from flax.traverse_util import unflatten_dict
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

from examples.photographs import load_photographs, read_photograph
from jax_cudnn_conv import linen as jnn

MODELS = ("timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k")
# timm's repositories hold no class names. This one's configuration has ImageNet's.
CLASS_NAMES_FROM = "microsoft/resnet-50"
NORM_VARIABLES = {
    "weight": ("params", "scale"),
    "bias": ("params", "bias"),
    "running_mean": ("batch_stats", "mean"),
    "running_var": ("batch_stats", "var"),
}


class StockConvBatchNorm(nn.Module):
    """Flax's two layers, sharing one scope so that their variables are named as `ConvBatchNorm`'s."""

    features: int
    kernel_size: tuple[int, int]
    strides: int
    padding: int
    activation: str | None

    @nn.compact
    def __call__(self, x: jax.Array, use_running_average: bool, residual: jax.Array | None) -> jax.Array:
        conv = nn.Conv(self.features, self.kernel_size, self.strides, self.padding, use_bias=False)
        norm = nn.BatchNorm(use_running_average)
        nn.share_scope(self, conv)
        nn.share_scope(self, norm)
        y = norm(conv(x)) + (0 if residual is None else residual)
        return nn.relu(y) if self.activation else y


class ResNet(nn.Module):
    """timm's ResNet in inference. Its depth and widths are read from the variables that it is applied to."""

    unit: Any = jnn.ConvBatchNorm

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        params = dict(self.variables["params"])

        def layer(name: str, x: jax.Array, stride: int, act: str | None, skip: Any = None) -> jax.Array:
            size, _, _, features = params[name]["kernel"].shape
            unit = self.unit(features, (size, size), stride, size // 2, activation=act, name=name)
            return unit(x, use_running_average=True, residual=skip)

        x = nn.max_pool(layer("conv1", x, 2, "relu"), (3, 3), (2, 2), ((1, 1), (1, 1)))
        blocks = sorted({tuple(name.split(".")[:2]) for name in params if name.startswith("layer")})
        for stage, index in blocks:
            block = f"{stage}.{index}"
            stride = 2 if stage != "layer1" and index == "0" else 1
            projects = f"{block}.downsample" in params
            skip = layer(f"{block}.downsample", x, stride, None) if projects else x
            if f"{block}.conv3" in params:
                x = layer(f"{block}.conv2", layer(f"{block}.conv1", x, 1, "relu"), stride, "relu")
                x = layer(f"{block}.conv3", x, 1, "relu", skip)
            else:
                x = layer(f"{block}.conv2", layer(f"{block}.conv1", x, stride, "relu"), 1, "relu", skip)
        return nn.Dense(len(params["fc"]["bias"]), name="fc")(x.mean((1, 2)))


def convert(weights: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """A timm state dictionary as `ResNet`'s variables: each norm's go beside its convolution's kernel."""
    variables = {}
    for key, value in weights.items():
        module, name = key.rsplit(".", 1)
        owner = module.replace("bn", "conv").replace("downsample.0", "downsample")
        owner = owner.replace("downsample.1", "downsample")
        if value.ndim == 4:
            variables["params", owner, "kernel"] = value.transpose(2, 3, 1, 0)
        elif value.ndim == 2:
            variables["params", owner, "kernel"] = value.T
        elif name != "num_batches_tracked":
            collection, name = NORM_VARIABLES[name]
            variables[collection, owner, name] = value
    return unflatten_dict(variables)


def preprocess(photograph: np.ndarray, config: Mapping[str, Any]) -> np.ndarray:
    """The centre of the photograph as a batch of one, scaled as the model's training images were."""
    size = tuple(config["input_size"][1:])
    margin = (1 - config["crop_pct"]) / 2
    crop = ImageOps.fit(Image.fromarray(photograph), size, Image.Resampling.BICUBIC, bleed=margin)
    return ((np.asarray(crop) / 255 - config["mean"]) / config["std"])[None].astype(np.float32)


def logits(unit: Any, variables: Mapping[str, Any], images: np.ndarray) -> np.ndarray:
    # On a GPU, float32 products otherwise keep only 10 bits, and no two programs agree closely.
    with jax.default_matmul_precision("highest"):
        return np.asarray(jax.jit(ResNet(unit).apply)(variables, images))


def read_config(repository: str) -> dict[str, Any]:
    return json.loads(Path(hf_hub_download(repository, "config.json")).read_text(encoding="utf-8"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photograph", nargs="?", type=Path, help="an image file (default: a cat)")
    parser.add_argument("--model", choices=MODELS, default=MODELS[0])
    args = parser.parse_args()
    try:
        photograph = (
            read_photograph(args.photograph.expanduser()) if args.photograph else load_photographs()[1]
        )
    except OSError as error:
        parser.error(str(error))

    config, names = read_config(args.model)["pretrained_cfg"], read_config(CLASS_NAMES_FROM)["id2label"]
    variables = convert(load_file(hf_hub_download(args.model, "model.safetensors")))
    images = preprocess(photograph, config)
    ours, stock = (logits(unit, variables, images)[0] for unit in (jnn.ConvBatchNorm, StockConvBatchNorm))

    probabilities = np.asarray(jax.nn.softmax(ours))
    for index in np.argsort(-ours)[:5]:
        print(f"{probabilities[index]:6.1%}  {names[str(index)]}")
    print(f"largest difference from stock Flax's logits: {np.abs(ours - stock).max():.1e}")


if __name__ == "__main__":
    main()
