"""Runs an earlier GPU's kernels on this one: within that GPU's limits, and from PTX for compute_80."""

import dataclasses
import functools

from jax_cudnn_conv._backends import hardware
from jax_cudnn_conv._backends.compiler import nvrtc
from jax_cudnn_conv._base.gpus import NAMED


def limited(gpu, name):
    """Its size and its rates stay its own."""
    return dataclasses.replace(
        gpu, architecture=NAMED[name].architecture, shared_memory=NAMED[name].shared_memory
    )


def compile_to_ptx():
    """The driver compiles that as it loads it."""
    flags, read = nvrtc.flags, nvrtc.Nvrtc._read
    nvrtc.flags = lambda architecture: [*flags(architecture)[:-1], "--gpu-architecture=compute_80"]
    nvrtc.Nvrtc._read = lambda self, what, program: read(self, what.replace("CUBIN", "PTX"), program)


def simulate(name):
    describe = hardware._describe
    hardware._describe = functools.cache(lambda device: limited(describe(device), name))
    compile_to_ptx()
