import functools
from .._core.conv_pass import ConvPass
from .._core.errors import UnsupportedError
from .route import Route
def fingerprint(step, platforms):
    return repr(step)
def route(step, platform, *operands):
    if platform != "cuda" and step.options.implementation in ("cudnn", "cuda"):
        raise UnsupportedError(f"implementation={step.options.implementation!r} needs an NVIDIA GPU")
    return Route("xla", functools.partial(step.twin, widen=platform == "cpu") if isinstance(step, ConvPass) else step.twin)
def default_platform():
    return "cpu"
