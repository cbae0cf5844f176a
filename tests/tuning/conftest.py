import pytest
from support.machine import Machine

from jax_cudnn_conv._tuning import choice, forms


@pytest.fixture
def machine(monkeypatch, tmp_path):
    yield Machine(monkeypatch, tmp_path / "plans")
    choice.forget_choices()


@pytest.fixture
def cudnn_alone(monkeypatch):
    """None of our dense kernels competes."""
    monkeypatch.setattr(forms, "for_own_kernels", lambda *_: [])
