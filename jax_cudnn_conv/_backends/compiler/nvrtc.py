"""NVRTC, NVIDIA's compiler as a library. It needs no GPU, and JAX's CUDA plugins install it."""

import ctypes
import functools
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

# The folders of NVIDIA's wheels, by CUDA's version.
_FOLDERS = {12: "nvidia/cuda_nvrtc/lib", 13: "nvidia/cu13/lib"}
# Functions that the extension shares with the kernels say nothing of where they run.
_FLAGS = ("--std=c++17", "--device-as-default-execution-space", "--ptxas-options=--verbose")


class Kernel(NamedTuple):
    text: str
    name: str  # With the template's arguments.


class Cubin(NamedTuple):
    symbol: str
    code: bytes


def flags(architecture: int) -> list[str]:
    """A cubin and not PTX, which a driver refuses from a newer NVRTC. wgmma needs sm90's own target."""
    return [*_FLAGS, f"--gpu-architecture=sm_{architecture}{'a' if architecture == 90 else ''}"]


def _strings(texts: Iterable[str]) -> Any:
    encoded = [text.encode() for text in texts]
    return (ctypes.c_char_p * len(encoded))(*encoded)


class Nvrtc:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        library.nvrtcGetErrorString.restype = ctypes.c_char_p
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        self._call("Version", ctypes.byref(major), ctypes.byref(minor))
        self._call("GetNumSupportedArchs", ctypes.byref(count))
        architectures = (ctypes.c_int * count.value)()
        self._call("GetSupportedArchs", architectures)
        self.version, self.architectures = f"{major.value}.{minor.value}", set(architectures)

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._library, f"nvrtc{function}")(*arguments):
            raise RuntimeError(
                f"nvrtc{function} failed: {self._library.nvrtcGetErrorString(status).decode()}"
            )

    def _read(self, what: str, program: ctypes.c_void_p) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"Get{what}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f"Get{what}", program, buffer)
        return buffer.raw

    def compile(self, kernel: Kernel, headers: Mapping[str, str], architecture: int) -> tuple[Cubin, str]:
        """The cubin, and the log with its registers and shared memory. Other threads run meanwhile."""
        program, symbol, name = ctypes.c_void_p(), ctypes.c_char_p(), kernel.name.encode()
        files = len(headers), _strings(headers.values()), _strings(headers)
        self._call("CreateProgram", ctypes.byref(program), kernel.text.encode(), b"kernel.cu", *files)
        try:
            self._call("AddNameExpression", program, name)
            options = flags(architecture)
            failed = self._library.nvrtcCompileProgram(program, len(options), _strings(options))
            log = self._read("ProgramLog", program).rstrip(b"\0").decode()
            if failed:
                raise RuntimeError(f"NVRTC {self.version} cannot compile {kernel.name}:\n{log}")
            self._call("GetLoweredName", program, name, ctypes.byref(symbol))
            return Cubin((symbol.value or b"").decode(), self._read("CUBIN", program)), log
        finally:
            self._call("DestroyProgram", ctypes.byref(program))


@functools.cache
def find(cuda: int) -> Nvrtc | None:
    """That of this major version of CUDA, from NVIDIA's wheel or else from the system."""
    name = f"libnvrtc.so.{cuda}"
    in_wheels = (Path(entry, _FOLDERS[cuda], name) for entry in sys.path)
    try:
        if not (library := next(filter(Path.exists, in_wheels), None)):
            return Nvrtc(ctypes.CDLL(name))
        # NVRTC 13.0 opens these by name, and does not look in its own folder.
        for builtins in library.parent.glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(builtins))
        return Nvrtc(ctypes.CDLL(str(library)))
    except OSError:
        return None
