"""A convolution and a norm with given statistics, as one pass with a scale and a bias in its epilogue.

The scale is not multiplied into the kernel, where rounding would spoil outputs whose terms cancel. Under
differentiation the two run apart: the gain's gradient needs the convolution's result.
"""

import dataclasses
from typing import Any

from ..._passes.conv import Epilogue
from ..._passes.norm import affine
from ..._primitive.primitive import run_pass
from ..chain import Chain, Operands, Outcome, RunChain
from ..differentiation import differentiated_as


def takes(chain: Chain, operands: Operands) -> bool:
    norm = chain.norm
    is_fixed = bool(norm and not (norm.uses_moments or norm.per_sample or norm.inplace))
    return is_fixed and chain.conv is not None and not (chain.gate or chain.pool)


def run(chain: Chain, operands: Operands, run_chain: RunChain) -> Outcome:
    conv, norm = chain.conv, chain.norm
    assert conv and norm

    def folded(operands: Operands) -> Any:
        (center, gain, shift), _ = norm.coefficients(None, operands.norm)
        x, bias, residual = operands.x, shift - center * gain, operands.residual
        epilogue = Epilogue.of(x.dtype, bias, residual, chain.activation, gain)
        pass_ = dataclasses.replace(conv, epilogue=epilogue)
        return run_pass(pass_, x, operands.kernel, gain, bias, residual)[0], None

    def apart(operands: Operands) -> Any:
        (z,) = run_pass(conv, operands.x, operands.kernel)
        if chain.options.implementation:
            return run_chain(chain.without("conv"), operands.after_conv(z)).y, None
        # Without moments XLA needs one pass over the image each way, where ours take two to go back.
        before, _ = affine(z, norm.coefficients(None, operands.norm)[0], operands.residual)
        return chain.activation(before).astype(z.dtype), None

    y, _ = differentiated_as(folded, apart)(operands)
    return Outcome([y])
