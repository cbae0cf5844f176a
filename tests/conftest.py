"""Eight CPU devices, a private tuning cache, and the marks."""

import contextlib
import dataclasses
import gc
import os

import jax
import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Most of the suite's time is the compiling of tiny programs. Later JAX has no flag for the older emitters.
QUICK_COMPILING = ["--xla_cpu_parallel_codegen_split_count=1"]
if jax.__version_info__ < (0, 11):
    QUICK_COMPILING.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join([*QUICK_COMPILING, os.environ.get("XLA_FLAGS", "")])
os.environ["KERAS_BACKEND"] = "jax"
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_traceback_in_locations_limit", 0)  # Under pytest they are long, and slow to lower.
pytest.register_assert_rewrite("support")


def pytest_addoption(parser):
    parser.addoption("--huge", action="store_true", help="run the tests that need tens of GiB on a GPU")
    parser.addoption("--simulate", metavar="GPU", help="run our kernels as on this earlier GPU, such as A100")


def pytest_configure(config):
    if name := config.getoption("--simulate"):
        from benchmarks.simulation import simulate

        simulate(name)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("ampere"):
            item.add_marker("gpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("huge") and not item.config.getoption("--huge"):
        pytest.skip("needs --huge")
    if (item.get_closest_marker("gpu") or item.get_closest_marker("huge")) and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    if item.get_closest_marker("ampere") and float(jax.devices()[0].compute_capability) < 8:
        pytest.skip("needs another GPU")


@pytest.fixture(scope="session", autouse=True)
def private_tuning_cache(tmp_path_factory):
    os.environ["JAX_CUDNN_CONV_CACHE_DIR"] = str(tmp_path_factory.mktemp("tuning"))


@pytest.fixture(autouse=True)
def earlier_objects_frozen():
    """JAX's caches keep millions of objects, which each collection and each `explain` would go through."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def compile_effort(request):
    """On a CPU, optimising a tiny program takes far longer than running it."""
    is_tiny = jax.default_backend() == "cpu" and not request.node.get_closest_marker("large")
    jax.config.update("jax_disable_most_optimizations", is_tiny)


@pytest.fixture
def plan_for():
    """`plan_for("A100")` is `jcc.options(gpu="A100")` for the rest of a test."""
    import jax_cudnn_conv as jcc

    with contextlib.ExitStack() as stack:
        yield lambda gpu: stack.enter_context(jcc.options(gpu=gpu))


@pytest.fixture
def at_any_size(plan_for, monkeypatch):
    """Plans for a GPU on which every fusion pays: no cache, free launches and a slow cuDNN."""
    from jax_cudnn_conv._backends import hardware
    from jax_cudnn_conv._base.gpus import NAMED, Gpu

    here = hardware.gpu()
    gpu = here if here and here.architecture >= 80 else NAMED["H100"]
    flops = gpu.flops._replace(half=1e6, tf32=1e30)
    monkeypatch.setattr(Gpu, "tensor_core_rate", 1.0)  # Or that would slow mma.sync down as well.
    plan_for(dataclasses.replace(gpu, l2_cache=0, launch_seconds=0, flops=flops))


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
