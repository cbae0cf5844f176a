"""What a new process sees."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import jax_cudnn_conv as jcc


def run_python(*arguments, **environment):
    path = os.pathsep.join([str(Path(jcc.__file__).parents[1]), *sys.path])
    environment = os.environ | {"PYTHONPATH": path} | environment
    return subprocess.run([sys.executable, "-P", *arguments], env=environment, capture_output=True, text=True)


def test_importing_starts_no_backend():
    # With a platform that does not exist, whatever starts a backend raises.
    program = "import jax, jax_cudnn_conv.linen, jax_cudnn_conv.nnx; print('imported'); jax.devices()"
    done = run_python("-c", program, JAX_PLATFORMS="absent")
    assert done.stdout == "imported\n", done.stderr
    assert "Unable to initialize backend 'absent'" in done.stderr


@pytest.mark.slow
def test_training_on_a_cpu_warns_of_nothing_and_writes_no_cache(tmp_path):
    program = str(Path(__file__).parents[1] / "support/training_step.py")
    done = run_python("-W", "error", program, JAX_PLATFORMS="cpu", JAX_CUDNN_CONV_CACHE_DIR=str(tmp_path))
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("One step on cpu lowered the loss")
    assert not list(tmp_path.iterdir())
