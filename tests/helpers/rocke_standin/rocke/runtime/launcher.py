"""A stand-in for rocKE's launcher. A code object is a word, and its kernel runs on host pointers."""

import ctypes
from dataclasses import dataclass

import numpy as np


@dataclass
class LaunchConfig:
    grid: tuple
    block: tuple
    fence: bool = True


def _array(pointer, size, dtype):
    return np.frombuffer((ctypes.c_char * size).from_address(pointer), dtype)


class KernelLauncher:
    def __init__(self, *, hsaco, kernel_name, signature):
        self._word = hsaco

    def __call__(self, values, *, config):
        assert not config.fence, "a fenced launch waits for the GPU"
        c, k = _array(*values["sub_gemms"], np.int32)
        dy, w, dx = (_array(*values[name], np.float16) for name in ("dy", "w", "dx"))
        product = (dy.reshape(-1, k).astype(np.float32) @ w.reshape(k, c)).ravel()
        dx[:] = {b"stores": product, b"adds": dx + product, b"halves": product / 2}[self._word]
