"""The package's one door to JAX's internals."""

import runpy
from pathlib import Path

import pytest

from jax_cudnn_conv._base import jax_internals


def test_a_jax_that_has_moved_an_internal_is_named(monkeypatch):
    monkeypatch.delattr("jax._src.core.NamedAxisEffect")
    with pytest.raises(
        ImportError, match=r"needs jax._src.core:NamedAxisEffect, which JAX \S+ no longer has"
    ):
        runpy.run_path(jax_internals.__file__)


def test_no_other_module_uses_them():
    package = Path(jax_internals.__file__).parents[1]
    assert [path.name for path in package.rglob("*.py") if "jax._src" in path.read_text()] == [
        "jax_internals.py"
    ]
