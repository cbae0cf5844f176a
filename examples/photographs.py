"""Square patches of real photographs: those in scikit-image's wheel, or those in a folder."""

import sys
from importlib import resources
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

BUNDLED = ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")
# Patches of a camera's full resolution show only texture, and a folder of such images fills the memory.
SHORT_SIDE_LIMIT = 512


def read_photograph(path: str | Path, min_side: int = 1) -> np.ndarray:
    """An image file as upright RGB, `uint8[height, width, 3]`, with no side under `min_side`."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I"):  # Pillow clips 16-bit grey instead of scaling it.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "F":
        values = np.nan_to_num(np.asarray(image)).clip(0)
        image = Image.fromarray((values / max(values.max(), 1) * 255).round().astype(np.uint8))
    white = Image.new("RGBA", image.size, "white")
    image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    zoom = max(min_side, min(*image.size, SHORT_SIDE_LIMIT)) / min(image.size)
    return np.asarray(image.resize((round(image.width * zoom), round(image.height * zoom))))


def load_photographs(folder: str | Path | None = None, min_side: int = 1) -> list[np.ndarray]:
    """Every readable image in `folder` and below it, or scikit-image's photographs."""
    if folder is None:
        data = Path(str(resources.files("skimage"))) / "data"
        return [read_photograph(data / name, min_side) for name in BUNDLED]
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise ValueError(f"{root} is not a folder")
    readable = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    photographs = []
    for path in sorted(root.rglob("*")):
        hidden = any(part.startswith(".") for part in path.relative_to(root).parts)
        if path.suffix.lower() in readable and path.is_file() and not hidden:
            try:
                photographs.append(read_photograph(path, min_side))
            except (OSError, Image.DecompressionBombError) as error:
                print(f"skipped {path}: {error}", file=sys.stderr)
    if not photographs:
        raise ValueError(f"{root} holds no readable image (PNG, JPEG, TIFF, WebP, ...)")
    return photographs


def load_patches(count: int, size: int, folder: str | Path | None = None, seed: int = 0) -> np.ndarray:
    """Random crops of the photographs, `float32[count, size, size, 3]` in [0, 1]."""
    photographs = load_photographs(folder, min_side=size)
    rng = np.random.default_rng(seed)
    patches = np.empty((count, size, size, 3), np.float32)
    for patch in patches:
        photograph = photographs[rng.integers(len(photographs))]
        top, left = (rng.integers(side - size + 1) for side in photograph.shape[:2])
        patch[:] = photograph[top : top + size, left : left + size] / 255
    return patches
