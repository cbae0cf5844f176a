"""`python -m jax_cudnn_conv` passes on a sound installation, and fails on a wrong one."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import jax_cudnn_conv as jcc
from jax_cudnn_conv import __main__ as command
from jax_cudnn_conv._passes.conv import Epilogue
from jax_cudnn_conv._self_check.blocks import BLOCKS
from jax_cudnn_conv._self_check.checks import CHECKS
from jax_cudnn_conv._self_check.families import kernel_checks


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


@pytest.mark.parametrize("is_sound", [True, False])
def test_the_table_of_blocks_marks_a_difference(is_sound, monkeypatch, capsys):
    block = dataclasses.replace(BLOCKS["3x3, pool"], shapes=[(2, 8, 8, 4), (3, 3, 4, 4)])
    monkeypatch.setattr(command, "BLOCKS", {"small": block})
    if not is_sound:
        monkeypatch.setattr(jcc, "fuse", lambda function: lambda *operands: 1.1 * function(*operands))
    assert command._compare_blocks(["float32"]) == is_sound
    row = capsys.readouterr().out.splitlines()[-1]
    assert row.startswith("| small | float32 | ") and ("FAILED" in row) != is_sound


@pytest.mark.parametrize(("gpu", "count"), [("T4", 0), ("L4", 10), ("H200", 10)])
def test_each_tensor_core_kernel_has_a_check(gpu, count, plan_for):
    plan_for(gpu)
    assert len(dict(kernel_checks())) == count


@pytest.mark.ampere
def test_those_checks_pass():
    assert {check.run() for _, check in kernel_checks()} == {"cuda"}
