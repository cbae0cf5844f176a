"""Runs a test module's functions in processes of their own, which can join in a job on loopback."""

import json
import os
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
from jaxlib import _jax

import jax_cudnn_conv as jcc

_CALL = "import json, runpy, sys; path, name, args = json.loads(sys.argv[1]); "
_CALL += "print(json.dumps(runpy.run_path(path)[name](*args)))"
ON_CPUS = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}


def run_processes(function, *arguments, settings=ON_CPUS):
    """Calls the function with each list of arguments, side by side, and returns the results."""
    path = os.pathsep.join([str(Path(jcc.__file__).parents[1]), *sys.path])
    environment = os.environ | settings | {"PYTHONPATH": path}
    # gRPC would send even loopback connections to a proxy.
    environment = {name: value for name, value in environment.items() if not name.lower().endswith("_proxy")}
    calls = (json.dumps([function.__code__.co_filename, function.__name__, args]) for args in arguments)
    start = partial(subprocess.Popen, env=environment, stdout=subprocess.PIPE, text=True)
    processes = [start([sys.executable, "-c", _CALL, call]) for call in calls]
    try:
        outputs = [process.communicate(timeout=240)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes)
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def run_job(function, *args, **keywords):
    """In two processes. The function's first arguments are those of `join_job`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return run_processes(function, *([port, index, *args] for index in range(2)), **keywords)


def join_job(port, index):
    address = f"127.0.0.1:{port}"
    # JAX has no setting for it, and would listen on whatever the host's name resolves to, if anything.
    _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.distributed.initialize(
        address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
