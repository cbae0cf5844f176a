"""A block with one small change gives the plain program's values and gradients, on any data.

CHANGED_BLOCKS=3000 runs so many cases.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.changed_blocks import DATA, Case
from support.programs import no_tf32, random  # noqa: F401

import jax_cudnn_conv as jcc

CASES = {str(seed): Case.draw(seed) for seed in range(int(os.environ.get("CHANGED_BLOCKS", 10)))}
CASES["inf - inf stays NaN"] = Case("upsampling", "quick gelu", "a clip", 383, "once", "bfloat16")
NOT_FINITE = "infinite", "minus infinite", "NaN"
DRAWS = 3  # Rounding may tip a kink or a tie either way, but not in every draw.


def with_pullback(f):
    """A result that is not finite has no gradient to speak of, so the loss leaves it out."""

    def run(*args):
        ys, pullback = jax.vjp(f, *args)
        weights = (random(*y.shape, seed=1).astype(jnp.bfloat16).astype(y.dtype) for y in ys)
        return ys, pullback([jnp.where(jnp.isfinite(y), weight, 0) for y, weight in zip(ys, weights)])

    # On a GPU, XLA itself would drop a pair of casts.
    return jax.jit(run, compiler_options={"xla_allow_excess_precision": False})


def fault(ours, plain, exact, eps, is_value):
    """Judged where the plain program has the kind of number that float64 gives."""
    ours, plain, exact = (np.asarray(v, np.float64) for v in (ours, plain, exact))
    if is_value and np.isfinite(ours[np.isnan(plain) & np.isnan(exact)]).any():
        return "a NaN is lost"
    if is_value and (ours != plain)[np.isinf(plain) & (plain == exact)].any():
        return "an infinity is lost"
    finite = np.isfinite(plain) & np.isfinite(exact)
    ours, plain, exact = ours[finite], plain[finite], exact[finite]
    if not np.isfinite(ours).all():
        return "it is not finite"
    our_error, plain_error = (np.abs(v - exact).max(initial=0) for v in (ours, plain))
    if our_error > 4 * plain_error + 8 * eps * np.abs(exact).max(initial=1e-30):
        return f"an error of {our_error:.2g}, where the plain program's is {plain_error:.2g}"
    return None


def has_a_gradient(case, data):
    """Whether there is one right gradient to compare."""
    if data == "tiny" and case.block == "bias and pool":  # The bias swallows the data, so all pixels tie.
        return False
    # JAX leaves out a product with a gradient that it knows to be zero, and a kernel takes it.
    has_known_zeros = case.change == "no gradient" or case.use == "inner gradient"
    return not (has_known_zeros and data in NOT_FINITE)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_changed_block(case):
    fused, plain = with_pullback(jcc.fuse(case)), with_pullback(case)
    # The last bit of float32 may tip a rounding to float16.
    least = 1e-3 if case.change in ("through float16", "fewer bits") else 1e-5
    eps = max(float(jnp.finfo(case.dtype).eps), least)

    def faults(data, draw):
        x, w, v = (random(*shape, seed=draw) for shape in ((3, 6, 4, 8), (3, 3, 8, 8), (8,)))
        args = [array.astype(case.dtype) for array in (DATA[data](x), w / 8, 1 + v / 4)]
        if data in NOT_FINITE and (case.block == "resize" or case.mends_a_statistic(*args)):
            return {}  # The manual's limits say what differs.
        with jax.default_device(jax.devices("cpu")[0]):
            expected = plain(*args)
            with jax.enable_x64():
                exact = plain(*(array.astype(np.float64) for array in args))
        results = enumerate(zip(*map(jax.tree.leaves, (fused(*args), expected, exact))))
        found = {i: fault(*arrays, eps, is_value=i < len(expected[0])) for i, arrays in results}
        return {
            i: reason
            for i, reason in found.items()
            if reason and (i < len(expected[0]) or has_a_gradient(case, data))
        }

    for data in DATA:
        assert not all(faults(data, draw) for draw in range(DRAWS)), f"{case}, {data}: {faults(data, 0)}"
