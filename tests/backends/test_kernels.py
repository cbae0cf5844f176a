"""Each of our kernels takes its pass's operands and no others, and on a GPU gives its twin's results."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest
from support.machine import H100
from support.passes import examples
from support.planning import make_problem
from support.programs import call_names, random

from jax_cudnn_conv._backends import cuda, hardware, native
from jax_cudnn_conv._backends.table import BACKENDS
from jax_cudnn_conv._base.options import Options
from jax_cudnn_conv._passes.activations import Activation
from jax_cudnn_conv._passes.conv import Epilogue
from jax_cudnn_conv._passes.gram_backward import GramBackward
from jax_cudnn_conv._passes.whole_norm import WholeBackward, WholeForward, WholeInference

KERNELS, LIMIT = BACKENDS["cuda"], 2**30
EXAMPLES = list(examples())
OF_TRIALS = {"clock", "digest", "longest_pause", "noise"}


@pytest.fixture
def h100(monkeypatch):
    monkeypatch.setattr(hardware, "gpu", lambda: H100)


def lowered(backend, pass_, types, configuration):
    run = backend.runner(pass_, types, configuration, backend.workspace(pass_, types, configuration, LIMIT))
    with jax.enable_x64():
        return jax.jit(run).trace(*types).lower(lowering_platforms=("cuda",)).as_text()


def test_the_examples_reach_every_kernel_and_its_handler(h100):
    reached = {}
    for pass_, types in EXAMPLES:
        for configuration in KERNELS.configurations(pass_, types):
            reached[cuda.kernel_call(pass_, types, configuration).kernel, configuration] = pass_, types
    kernels = native.extension().kernels()
    assert {(name, c) for name in kernels.keys() - OF_TRIALS for c in kernels[name]} == reached.keys()
    for (name, configuration), example in reached.items():
        assert call_names(lowered(KERNELS, *example, configuration)) == [name]
        assert f"jcc_{name}" in native.extension().handlers()


@pytest.mark.parametrize("ins, width, folded", [(8, 16, 64), (24, 6, 48), (16, 7, 16), (64, 4, 64)])
def test_narrow_pixels_fill_a_tile_of_the_gram_kernel(ins, width, folded):
    pass_ = GramBackward(options=Options())
    operands = random(2, width, 40), random(2, width, ins), random(40 + 2 * ins, ins), random(ins)
    arranged = pass_.for_kernels(*operands)
    assert arranged[1].shape[-1] == folded
    with jax.default_matmul_precision("highest"):
        (got,), (want,) = pass_.twin(*arranged), pass_.twin(*operands)
    np.testing.assert_allclose(got.reshape(want.shape), want, atol=1e-4)


def damaged(arrays):
    """With one array too long, and with one too many."""
    for name, array in arrays.items():
        yield arrays | {name: jax.ShapeDtypeStruct((array.shape[0] + 1, *array.shape[1:]), array.dtype)}
    yield arrays | {"stranger": jax.ShapeDtypeStruct((1,), np.float32)}


def test_a_call_with_a_wrong_array_is_refused(h100):
    for pass_, types in EXAMPLES:
        call = cuda.kernel_call(pass_, types, KERNELS.configurations(pass_, types)[0])
        calls = [dataclasses.replace(call, results=results) for results in damaged(call.results)]
        # Sums have no batch, so an image alone may have any.
        if len(types) > 1:
            calls += [dataclasses.replace(call, operands=operands) for operands in damaged(call.operands)]
        for wrong in calls:
            with pytest.raises(RuntimeError, match=r"must be|takes no stranger"):
                wrong.check(LIMIT)


def cudnn_calls():
    epilogue = Epilogue(bias=True, residual=True, scale=True, activation=Activation("relu"))
    for op, kernel in itertools.product(["fprop", "dgrad", "wgrad"], [1, 3]):
        yield make_problem(op, (5, 6), kernel, wide=op == "wgrad" and kernel == 1)
    yield make_problem("fprop", (7,), 3, epilogue=epilogue)
    yield make_problem("fprop", (4, 5, 6), 3, epilogue=Epilogue(moments=True))


def assert_graph_fits(backend, pass_, types, monkeypatch):
    """The graph's tensors are the call's operands and results, byte for byte."""
    calls, call = [], native.call

    def record(target, results, operands, attributes, *args, **kwargs):
        calls.append((target, [*operands, *results], attributes["graph"]))
        return call(target, results, operands, attributes, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(native, "call", record)
        patch.setattr(hardware, "cuda_devices", list)
        lowered(backend, pass_, types, "")
    ((target, arrays, graph),) = calls
    assert native.extension().tensor_bytes(graph) == [np.prod(a.shape) * a.dtype.itemsize for a in arrays]
    return f"jcc_{target}"


def test_every_cudnn_graph_has_a_handler_and_the_size_of_its_arrays(monkeypatch):
    image, vector = jax.ShapeDtypeStruct((2, 3, 4, 8), np.float16), jax.ShapeDtypeStruct((8,), np.float32)
    options = EXAMPLES[0].pass_.options
    forward = WholeForward(eps=1e-5, activation=Activation("relu"), residual=True, options=options)
    calls = [(problem.pass_, problem.operands) for problem in cudnn_calls()] + [
        (forward, [image, vector, vector, image]),
        (WholeInference(options=options), [image, *[vector] * 4]),
        (WholeBackward(options=options), [image, image, *[vector] * 3]),
    ]
    backends = [backend for backend in BACKENDS.values() if backend.route == "cudnn"]
    pairs = [(backend, call) for backend in backends for call in calls if backend.applies(*call)]
    assert {backend for backend, _ in pairs} == set(backends)
    targets = {assert_graph_fits(backend, *call, monkeypatch) for backend, call in pairs}
    assert targets | {"jcc_cudnn_trial"} == {t for t in native.extension().handlers() if "cudnn" in t}


@pytest.mark.gpu
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda e: f"{e.pass_.name}-{e.types[0].dtype}")
def test_a_kernel_gives_its_twins_results(example, x64):
    pass_, types = example
    if hardware.gpu().architecture < 80 and not cuda.offers(pass_, types):
        pytest.skip("needs another GPU")
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.device_get(jax.jit(pass_.cpu_twin)(*example.operands()))
    for configuration in KERNELS.configurations(pass_, types):
        workspace = KERNELS.workspace(pass_, types, configuration, LIMIT)
        results = jax.jit(KERNELS.runner(pass_, types, configuration, workspace))(*example.operands())
        names = [result.name for result in pass_.results(*types)]
        # These kernels never round the gradient between their layers, and their twins do.
        is_joined = pass_.name in ("depthwise_norm_backward", "summing_dgrad")
        for name, got, want in zip(names, results, expected, strict=True):
            itemsize = types[0].dtype.itemsize if is_joined else want.dtype.itemsize
            tolerance = {1: 0, 2: 2**-7, 4: 2**-16, 8: 2**-40}[itemsize]
            got, want = np.asarray(got, np.float64), want.astype(np.float64)
            bound = tolerance * (np.abs(want).max() if is_joined else np.abs(want).mean())
            np.testing.assert_allclose(
                got, want, rtol=tolerance, atol=bound, err_msg=f"{configuration} {name}"
            )
        if is_joined and "sums" in names:  # So the sums are held closely to the kernel's own gradient.
            dx = np.asarray(results[0], np.float64).reshape(-1, results[0].shape[-1])
            np.testing.assert_allclose(results[-1][0], dx.sum(0), atol=2**-20 * np.abs(dx).sum(0).max())
