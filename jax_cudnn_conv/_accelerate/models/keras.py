"""Keras 3: a second model of the same class, with the same layers, whose `call` is replaced.

Keras saves a model's class and configuration, so what is saved is the plain model. Running one `call` as a
pure function needs more of Keras than its public API, and all of that is in this file.
"""

import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any

import keras
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from . import calls

# These hold the plain model's compiled steps, and Keras makes them again when they are None.
_STEPS = ("train_function", "test_function", "predict_function")


def accelerate(model: Any) -> Any:
    if keras.backend.backend() != "jax":
        warnings.warn(
            f"Keras runs on {keras.backend.backend()}, so nothing is accelerated. Set KERAS_BACKEND=jax.",
            stacklevel=3,
        )
        return model
    if isinstance(model.call, _Call):
        return model
    accelerated = _with_same_layers(model)
    vars(accelerated)["call"] = _Call(accelerated)
    vars(accelerated)["__reduce_ex__"] = lambda protocol: (_load_accelerated, accelerated.__reduce__())
    return accelerated


def _with_same_layers(model: Any) -> Any:
    """A shallow copy that can be built and compiled without any effect on `model`."""
    new = type(model).__new__(type(model))  # type: ignore[call-overload]
    own = {"build", "_tracker"}  # `__new__` has bound these to the new model.
    for store in new._tracker.config:
        own.add(f"_{store}")
        for member in getattr(model, f"_{store}"):
            new._tracker.add_to_store(store, member)
    for name, value in vars(model).items():
        if name in _STEPS:
            vars(new)[name] = None
        elif name not in own:
            vars(new)[name] = copy.copy(value) if type(value) in (list, set, dict) else value
    if model._tracker.locked:
        new._lock_state()
    return new


def _load_accelerated(load: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return accelerate(load(*arguments))


class _Call:
    def __init__(self, model: Any) -> None:
        functools.update_wrapper(self, model.call)
        self._model, self._call = model, model.call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        plain = functools.partial(self._call, *args, **kwargs)
        if in_symbolic_scope():  # Keras is finding shapes, or creating the variables.
            return plain()
        return calls.run(plain, lambda: _fuse_call(self._model, plain))


class _RecordingScope(keras.StatelessScope):
    """Reads variables as the scope around it does, and keeps assignments and losses to itself."""

    def __init__(self) -> None:
        super().__init__(collect_losses=True, initialize_variables=False)
        self.assigned: dict[int, keras.Variable] = {}

    def add_update(self, update: tuple[keras.Variable, Any]) -> None:
        super().add_update(update)
        self.assigned[id(update[0])] = update[0]

    def get_current_value(self, variable: keras.Variable) -> Any:
        if id(variable) in self.assigned or self.original_scope is None:
            return super().get_current_value(variable)
        return self.original_scope.get_current_value(variable)


def _fuse_call(model: Any, call: Callable[[], Any]) -> Any:
    """Fuses `call`, and then does what it did beside returning its outputs."""
    layers, scope = model._flatten_layers(), _RecordingScope()

    def compute() -> tuple[Any, ...]:
        before = [dict(vars(layer)) for layer in layers]
        with scope:
            outputs = call()
            losses = [_take_losses(layer) for layer in layers]
        masks = [get_keras_mask(output) for output in keras.tree.flatten(outputs)]
        values = [scope.state_mapping.pop(key) for key in scope.assigned]
        scope.losses.clear()
        return outputs, masks, values, losses, list(map(_take_new_tracers, layers, before))

    outputs, masks, values, losses, attributes = calls.fused(compute)
    for output, mask in zip(keras.tree.flatten(outputs), masks):
        if mask is not None:
            set_keras_mask(output, mask)
    for variable, value in zip(scope.assigned.values(), values):
        variable.assign(value)
    for layer, own_losses, own_attributes in zip(layers, losses, attributes):
        if own_losses:  # A functional model takes none.
            layer.add_loss(own_losses)
        vars(layer).update(own_attributes)
    return outputs


def _take_losses(layer: Any) -> list[Any]:
    """A layer knows its losses by their ids, which Python reuses once these tracers are freed."""
    losses = layer._get_own_losses()
    layer._loss_ids.difference_update(map(id, losses))
    return losses


def _take_new_tracers(layer: Any, before: dict[str, Any]) -> dict[str, Any]:
    """A layer may keep an intermediate array as an attribute, for `compute_loss` to read."""
    attributes = vars(layer)
    names = [
        name for name, value in attributes.items() if calls.is_traced(value) and value is not before.get(name)
    ]
    return {name: attributes.pop(name) for name in names}
