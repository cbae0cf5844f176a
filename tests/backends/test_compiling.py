"""Our kernels compile for every GPU with the NVRTC of either CUDA, and their cache costs at most time."""

import concurrent.futures
import dataclasses
import functools
import itertools
import os
import re

import jax
import numpy as np
import pytest
from support.passes import examples
from support.programs import call_names

import jax_cudnn_conv as jcc
from jax_cudnn_conv._backends import cuda, native
from jax_cudnn_conv._backends.compiler import Compiler, nvrtc
from jax_cudnn_conv._base.errors import warn_once
from jax_cudnn_conv._base.gpus import NAMED

GPUS = ["T4", "A100", "A10", "L4", "H200", "B200", "RTX 5090"]
# CI compiles for one GPU of each kind.
QUICK_TARGETS = [("T4", 13), ("A100", 12), ("H200", 13), ("RTX 5090", 13)]
CLOCK = nvrtc.Kernel('#include "kernels/trial/trial.cuh"', "jcc::ClockKernel")


def find(version):
    return nvrtc.find(version) or pytest.skip(f"needs the NVRTC of CUDA {version}")


def launches(gpu):
    time, noise = jax.ShapeDtypeStruct((2,), np.uint32), jax.ShapeDtypeStruct((9,), "bfloat16")
    sums = jax.ShapeDtypeStruct((4,), np.float32)
    for call in (
        native.KernelCall("longest_pause", {}, {"time": time}, {"nanoseconds": 1}, gpu),
        native.KernelCall("noise", {}, {"noise": noise}, {"seed": 1, "scale": 1}, gpu),
        native.KernelCall("digest", {"data": noise}, {"sums": sums}, {}, gpu),
    ):
        yield from call.check(0).launches
    for pass_, types in examples():
        planned = dataclasses.replace(pass_, options=dataclasses.replace(pass_.options, gpu=gpu))
        for needs in cuda.offers(planned, types).values():
            yield from needs.launches


@functools.cache
def sample(gpu):
    """Of each kernel, with each prologue and epilogue, the launch that takes the most shared memory."""
    families = {}
    for kernel, shared in sorted(launches(gpu), key=lambda launch: launch[1]):
        family = re.findall(r"\w+Kernel|\w+Row\b|Float32\w+|WindowPrologue|With\w+|Through\w+", kernel.name)
        families[tuple(family)] = kernel, shared
    return list(families.values())


@pytest.mark.parametrize(
    ("name", "version"),
    [
        pytest.param(*target, marks=() if target in QUICK_TARGETS else pytest.mark.slow)
        for target in itertools.product(GPUS, [12, 13])
    ],
)
def test_every_family_compiles_and_fits_the_gpus_shared_memory(name, version):
    gpu, compiler, headers = NAMED[name], find(version), native.extension().headers()
    for kernel, dynamic in sample(gpu):
        cubin, log = compiler.compile(kernel, headers, gpu.architecture)
        static = sum(map(int, re.findall(r"(\d+) bytes smem", log)))
        assert cubin.code.startswith(b"\x7fELF") and re.search(r"Used \d+ registers", log)
        assert static + dynamic <= gpu.shared_memory, kernel.name


def test_a_wheels_builtins_are_loaded_with_it(tmp_path, monkeypatch):
    folder, loaded = tmp_path / "nvidia/cu13/lib", []
    libraries = [folder / "libnvrtc-builtins.so.13.0", folder / "libnvrtc.so.13"]
    folder.mkdir(parents=True)
    for library in libraries:
        library.touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(nvrtc.ctypes, "CDLL", loaded.append)
    monkeypatch.setattr(nvrtc, "Nvrtc", lambda library: None)
    nvrtc.find.__wrapped__(13)
    assert loaded == list(map(str, libraries))


def test_the_sample_has_every_kernel():
    defined = re.findall(
        r"__global__ void\s+(?:__launch_bounds__\(.*\)\s+)?(\w+Kernel)\(",
        "".join(native.extension().headers().values()),
    )
    sampled = {
        kernel.name.partition("<")[0] for name in ("H200", "A100") for kernel, _ in sample(NAMED[name])
    }
    assert set(defined) == sampled | {"ClockKernel"}


@pytest.mark.parametrize(
    ("header", "name"),
    [
        ("norm/forward.cuh", "NormStatisticsKernel<int, 4, false>"),
        ("norm/forward.cuh", "NormApplyKernel<float, 4, Swish<float>>"),
        ("product/forward.cuh", "ProductKernel<float, 1, Identity<float>>"),
        ("ampere/filter_loop.cuh", "AmpereFilterKernel<HalfSupply<float, NoPrologue>, 1, 1>"),
    ],
)
def test_an_unknown_type_or_operation_does_not_compile(header, name):
    kernel = nvrtc.Kernel(f'#include "kernels/{header}"\nusing namespace jcc;', name)
    with pytest.raises(RuntimeError, match=r"(?s)cannot compile.*error"):
        find(13).compile(kernel, native.extension().headers(), 90)


class Process:
    """A new compiler, as a new process has. It counts what it compiles."""

    def __init__(self, folder, version=13, edit=""):
        real, self.folder, self.compiled = find(version), folder, 0
        self.version, self._compile = real.version, real.compile
        self._compiler = Compiler(self, native.extension().headers() | {"edit.h": edit})

    def compile(self, *arguments):
        self.compiled += 1
        return self._compile(*arguments)

    def cubin(self, architecture=80):
        return self._compiler.start(CLOCK, architecture, self.folder).result()


def compiles(folder, architecture=80, **process):
    process = Process(folder, **process)
    assert process.cubin(architecture).code.startswith(b"\x7fELF")
    return bool(process.compiled)


def test_a_cubin_is_found_again_only_for_the_same_sources_compiler_and_gpu(tmp_path):
    first, second = Process(tmp_path), Process(tmp_path)
    assert first.cubin() == first.cubin() == second.cubin()
    assert (first.compiled, second.compiled) == (1, 0)
    assert compiles(tmp_path, 90) and compiles(tmp_path, edit="// Another release.")
    assert compiles(tmp_path, version=12)


@pytest.mark.parametrize(
    "damage", [lambda good: b"", lambda good: good[:-9], lambda good: good[:-1] + bytes([good[-1] ^ 1])]
)
def test_a_damaged_file_is_replaced(tmp_path, damage):
    compiles(tmp_path)
    (path,) = tmp_path.glob("kernels/*")
    path.write_bytes(damage(path.read_bytes()))
    assert [compiles(tmp_path), compiles(tmp_path)] == [True, False]


def test_another_kernels_file_is_not_taken(tmp_path):
    compiles(tmp_path, 80)
    (first,) = tmp_path.glob("kernels/*")
    compiles(tmp_path, 90)
    (second,) = set(tmp_path.glob("kernels/*")) - {first}
    second.replace(first)
    assert compiles(tmp_path, 80)


@pytest.mark.parametrize("pattern", ["kernels", "kernels/*"])
@pytest.mark.parametrize("mode", [0o775, 0o757])
def test_nothing_is_loaded_that_others_can_write(tmp_path, pattern, mode):
    compiles(tmp_path)
    next(tmp_path.glob(pattern)).chmod(mode)
    assert compiles(tmp_path)


def test_the_cache_works_under_a_generous_umask(tmp_path, request):
    request.addfinalizer(functools.partial(os.umask, os.umask(0)))
    assert [compiles(tmp_path / "new"), compiles(tmp_path / "new")] == [True, False]


def test_a_cache_that_cannot_be_written_costs_one_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    warn_once.cache_clear()
    assert compiles(tmp_path / "file") and compiles(tmp_path / "file") and compiles(None)
    assert ["Cannot cache kernels" in record.message for record in caplog.records] == [True]


def test_many_writers_leave_one_good_file(tmp_path):
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert any(list(pool.map(compiles, [tmp_path] * 6)))
    assert len(list(tmp_path.glob("kernels/*"))) == 1 and not compiles(tmp_path)


def test_without_nvrtc_cudnn_and_xla_run_everything():
    def block(x, stem, depthwise):
        y = jcc.conv_batch_norm(x, stem, strides=2, padding=3, activation="relu")[0]
        return jcc.conv_batch_norm(jcc.max_pool(y, 2), depthwise, groups=64)[0].sum()

    def calls(gpu):
        shapes = (64, 224, 224, 3), (7, 7, 3, 64), (3, 3, 1, 64)
        with jcc.options(gpu=gpu):
            traced = jax.jit(jax.grad(block, (1, 2))).trace(
                *(jax.ShapeDtypeStruct(s, "bfloat16") for s in shapes)
            )
            return set(call_names(traced.lower(lowering_platforms=("cuda",)).as_text()))

    assert {"mend", "norm_apply", "max_pool", "depthwise_fprop"} <= calls(NAMED["H200"])
    without = calls(dataclasses.replace(NAMED["H200"], has_nvrtc=False))
    assert without == {"cudnn_conv_fprop", "cudnn_conv_dgrad", "cudnn_conv_wgrad"}
