"""What the tests of `accelerate(model)` share."""

import jax

import jax_cudnn_conv as jcc
from support.programs import random

X = random(2, 6, 6, 8)


def operations(f, *args):
    return {row.operation for row in jcc.explain(f, *args).rows}


def is_fused(f, *args):
    """Whether a norm or a pool of `f` is part of a chain. Rerouting alone makes none."""
    links = {link for chain, _ in jcc.explain(f, *args).fused for link in chain.split(", ")}
    return any(link.endswith(("norm", "scale and shift", "pool")) for link in links)


def filled(shapes):
    """Random positive weights, without compiling an initialiser."""
    return jax.tree.map(lambda leaf: abs(random(*leaf.shape)) / 8, shapes)


def assert_second_call_compiles_nothing(call, caplog):
    call()
    with jax.log_compiles():
        call()
    assert "Compiling" not in caplog.text
