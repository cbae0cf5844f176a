import pytest
from support.machine import Machine

from jax_cudnn_conv._tuning import choice


@pytest.fixture
def machine(monkeypatch, tmp_path):
    yield Machine(monkeypatch, tmp_path / "plans")
    choice.forget_choices()
