"""`python -m jax_cudnn_conv` passes on a sound installation, and fails on a wrong one."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

from jax_cudnn_conv import __main__ as command
from jax_cudnn_conv._passes.conv import Epilogue
from jax_cudnn_conv._self_check.checks import CHECKS


@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.slow
def test_every_check_passes(name):
    assert CHECKS[name].run()


def test_a_wrong_twin_fails_the_command(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["jax_cudnn_conv"])
    monkeypatch.setattr(command, "CHECKS", {"conv": CHECKS["conv"]})
    with jax.default_device(jax.devices("cpu")[0]):
        assert command.main() == 0
        pointwise = Epilogue.pointwise
        monkeypatch.setattr(Epilogue, "pointwise", lambda *arguments: 1.001 * pointwise(*arguments))
        jax.clear_caches()
        try:
            assert command.main() == 1
        finally:
            jax.clear_caches()
    assert "conv: FAILED. the value is off" in capsys.readouterr().out


@pytest.mark.parametrize("factor", [1.1, 0, jnp.nan, jnp.inf])
def test_one_wrong_entry_of_a_gradient_is_found(factor):
    check = CHECKS["conv, depthwise"]
    spoilt = jax.custom_vjp(lambda kernel: kernel)
    spoilt.defvjp(lambda kernel: (kernel, None), lambda _, dkernel: (dkernel.at[1, 1, 0, 3].mul(factor),))
    wrong = dataclasses.replace(check, function=lambda x, kernel: check.function(x, spoilt(kernel)))
    with pytest.raises(AssertionError, match="gradient of operand 1"):
        wrong.run()
