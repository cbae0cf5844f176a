"""`accelerate`, which picks the file for the model's framework. Each file imports its framework."""

import functools
import importlib
import sys
import warnings
from typing import Any, TypeVar, cast

from ..._fusion import labels
from ..lax.reroute import reroute
from ..mixed import products

Model = TypeVar("Model")

# A framework's module, its models' classes, and our file for it. A Keras layer can be an NNX module too.
_FRAMEWORKS = (
    ("keras", ("Layer",), "keras"),
    ("flax.linen", ("Module",), "linen"),
    ("flax.nnx", ("Module",), "nnx"),
    ("equinox", ("Module",), "equinox"),
    ("haiku", ("Transformed", "TransformedWithState"), "haiku"),
    ("haiku", ("MultiTransformed", "MultiTransformedWithState"), "haiku"),
)


def accelerate(model: Model, *, dtype: Any = None) -> Model:
    """Returns `model` with its convolutions, norms, activations, pools and upsampling fused.

    Train, evaluate and save the result as you did `model`, which is left as it was. Under `jit` a call goes
    through `fuse`. An eager call runs step by step, with its convolutions sent through this package.

    Args:
        model: a module of Flax Linen, Flax NNX or Equinox, a transformed function of Haiku, or a Keras 3
            model. The result is of the same kind, and has the same variables. Any other callable, such as a
            whole training step, has its convolutions sent through this package and nothing fused. For a
            model that is a plain function, use `fuse`.
        dtype: bfloat16 or float16 for mixed precision, as in `fuse`. It replaces that of an earlier wrapping.
    """
    half_type = products.half_type(dtype)
    for module, classes, file in _FRAMEWORKS:
        # If the user has not imported a framework, this cannot be one of its models.
        if any(isinstance(model, getattr(sys.modules.get(module), name, ())) for name in classes):
            return importlib.import_module(f"{__name__}.{file}").accelerate(model, half_type)
    if not callable(model):
        raise TypeError(
            f"accelerate needs a function, a model or another callable, got {type(model).__name__}"
        )
    if isinstance(model, type):
        warnings.warn(
            f"accelerate was given the class {model.__name__}, so nothing is accelerated. "
            f"Give it an instance: accelerate({model.__name__}(...)).",
            stacklevel=2,
        )
    rerouted = reroute(model)

    @functools.wraps(rerouted)
    def labelled(*args: Any, **kwargs: Any) -> Any:
        with labels.left_to_xla(labels.WHOLE_FUNCTION, labels.PLAIN_FUNCTION), products.using(half_type):
            return rerouted(*args, **kwargs)

    return cast(Any, labelled)
