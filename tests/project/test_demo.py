"""The demo, and the photographs that the examples train on."""

import re

import numpy as np
import pytest
from PIL import Image

from examples import demo
from examples.photographs import load_patches, load_photographs, read_photograph

GREY = np.arange(0, 240, 2, dtype=np.uint8).reshape(10, 12)


@pytest.mark.large
@pytest.mark.slow
def test_demo_learns_and_reports(tmp_path, capsys):
    demo.main(["--steps", "60", "--batch", "8", "--size", "16", "--output", str(tmp_path)])
    printed = capsys.readouterr()
    first, last = map(float, re.search(r"([\d.]+) at first, ([\d.]+) at the end", printed.out).groups())
    assert last < first / 3
    assert re.search(r"One step: [\d.]+ ms, and [\d.]+ ms without accelerate", printed.out)
    assert "3 x  conv, batch norm, leaky_relu" in printed.out
    assert {"fprop", "dgrad", "wgrad"} <= set(re.findall(r"[a-z]+", printed.out))
    assert "60/60" in printed.err
    shown = load_patches(1, 160, seed=1)[0]
    original, rebuilt = np.hsplit(np.asarray(Image.open(tmp_path / "demo.png"))[2:162, 2:322] / 255, 2)
    np.testing.assert_allclose(original, shown, atol=1e-6)
    assert 0 < np.mean((rebuilt - shown) ** 2) < np.mean((0.5 - shown) ** 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--size", "20"], "multiple of 8"),
        (["--images", "absent"], "not a folder"),
        (["--images", "."], "no readable"),
    ],
)
def test_demo_names_bad_arguments(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        demo.main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("grey.PNG", Image.fromarray(GREY)),
        ("palette.Gif", Image.fromarray(GREY)),
        ("opaque.png", Image.fromarray(GREY).convert("RGBA")),
        ("sixteen bits.png", Image.fromarray(GREY.astype(np.uint16) * 257)),
        ("sixteen bits.TIF", Image.fromarray(GREY.astype(np.uint16) * 257)),
        ("float.tiff", Image.fromarray(GREY.astype(np.float32) / 255)),
        ("print.tif", Image.fromarray(GREY).convert("CMYK")),
    ],
)
def test_every_kind_of_file_gives_the_same_pixels(name, image, tmp_path, capsys):
    (tmp_path / "holiday").mkdir()
    image.save(tmp_path / "holiday" / name)
    for other in "notes.txt", "._fork.jpg", "broken.JPG":
        (tmp_path / other).write_text("no image")
    [photograph] = load_photographs(tmp_path)
    np.testing.assert_array_equal(photograph, np.dstack([GREY] * 3))
    assert re.findall(r"skipped .*?(\w+\.\w+):", capsys.readouterr().err) == ["broken.JPG"]


def test_photographs_are_turned_upright_and_laid_on_white(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # To be turned clockwise.
    Image.fromarray(GREY).save(tmp_path / "turned.png", exif=exif)
    np.testing.assert_array_equal(read_photograph(tmp_path / "turned.png")[..., 0], np.rot90(GREY, -1))
    Image.new("RGBA", (4, 4)).save(tmp_path / "clear.png")
    assert (read_photograph(tmp_path / "clear.png") == 255).all()


def test_an_image_smaller_than_a_patch_is_enlarged(tmp_path):
    Image.new("RGB", (3, 7), (255, 0, 0)).save(tmp_path / "icon.png")
    np.testing.assert_array_equal(load_patches(2, 32, tmp_path), np.broadcast_to([1, 0, 0], (2, 32, 32, 3)))
