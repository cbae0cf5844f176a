"""Flax layers. `linen` and `nnx` own the variables; the other modules compute, for both."""

try:
    import flax  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "jax_cudnn_conv.linen and jax_cudnn_conv.nnx need Flax: run `pip install flax`, "
        "or install this package with its `flax` extra",
        name=error.name,
    ) from error
