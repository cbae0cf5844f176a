"""The operations in NumPy, for 2D images with a padding of 1. They share no code with what they check."""

import numpy as np
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view

_EPS = 1e-5


def _windows(x: ndarray, stride: int = 1, fill: float = 0) -> ndarray:
    """(N, H, W, C, 3, 3)."""
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=fill)
    return sliding_window_view(padded, (3, 3), (1, 2))[:, ::stride, ::stride]


def elu(x: ndarray) -> ndarray:
    return np.where(x > 0, x, np.expm1(x))


def conv(x: ndarray, kernel: ndarray) -> ndarray:
    return np.einsum("nhwcij,ijco->nhwo", _windows(x), kernel)


def depthwise_conv(x: ndarray, kernel: ndarray) -> ndarray:
    return np.einsum("nhwcij,ijc->nhwc", _windows(x), kernel[:, :, 0])


def conv_transpose(y: ndarray, kernel: ndarray, stride: int = 1) -> ndarray:
    batch, height, width, channels = y.shape
    spaced = np.zeros((batch, (height - 1) * stride + 1, (width - 1) * stride + 1, channels))
    spaced[:, ::stride, ::stride] = y
    return conv(spaced, kernel[::-1, ::-1].swapaxes(2, 3))


def conv_backward_filter(x: ndarray, dy: ndarray) -> ndarray:
    return np.einsum("nhwcij,nhwo->ijco", _windows(x), dy)


def _standardised(x: ndarray, axes: tuple[int, ...]) -> ndarray:
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + _EPS)


def batch_norm(x: ndarray, scale: ndarray, bias: ndarray) -> ndarray:
    return _standardised(x, (0, 1, 2)) * scale + bias


def group_norm(x: ndarray, scale: ndarray, bias: ndarray, groups: int) -> ndarray:
    return _standardised(x.reshape(*x.shape[:-1], groups, -1), (1, 2, 4)).reshape(x.shape) * scale + bias


def max_pool(x: ndarray, stride: int) -> ndarray:
    return _windows(x, stride, -np.inf).max((-2, -1))


def avg_pool(x: ndarray, stride: int) -> ndarray:
    return _windows(x, stride).mean((-2, -1))
