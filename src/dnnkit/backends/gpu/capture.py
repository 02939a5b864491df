"""Working while a CUDA graph is being captured."""

from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int

import torch

from dnnkit.backends.gpu import driver
from dnnkit.backends.gpu.card import Card

_CAPTURE_MODE_RELAXED = 2  # from cuda.h


def is_capturing(index: int) -> bool:
    if not torch._C._cuda_getCurrentRawStream(index):  # The default stream cannot be captured.
        return False
    with torch.cuda.device(index):
        return torch.cuda.is_current_stream_capturing()


@contextmanager
def allowing_setup(card: Card) -> Iterator[None]:
    """Lets this thread allocate, and use and wait for other streams, which would otherwise break any capture."""
    if card.backend != "cuda":
        yield
        return
    mode, exchange = c_int(_CAPTURE_MODE_RELAXED), driver.library().cuThreadExchangeStreamCaptureMode
    driver.check(exchange(byref(mode)))
    try:
        yield
    finally:
        exchange(byref(mode))
