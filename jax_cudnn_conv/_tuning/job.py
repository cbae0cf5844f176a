"""Makes the processes of a `jax.distributed` job use the same plans, since they must compile one program.

The first process to settle a problem publishes its choice, and every other takes that in place of its own.
Nobody waits, so it does not matter which processes compile a program, or whether one has died.
"""

from collections.abc import Callable

import jax

from .._base import jax_internals
from .._base.version import VERSION


def agreed(topic: str, propose: Callable[[], str]) -> str:
    """The job's first proposal on this topic. `propose` is not called if there is one already."""
    store, key = jax_internals.job_store(), f"jax_cudnn_conv/{VERSION}/{topic}"
    try:
        return store.key_value_try_get(key)
    except jax.errors.JaxRuntimeError as error:
        if not str(error).startswith("NOT_FOUND"):
            raise
    proposal = propose()
    try:
        store.key_value_set(key, proposal, allow_overwrite=False)
    except jax.errors.JaxRuntimeError as error:
        if not str(error).startswith("ALREADY_EXISTS"):
            raise
        return store.key_value_try_get(key)
    return proposal
