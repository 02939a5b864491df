"""Numbers from the host, such as scales, kept on the card for as long as a queued or captured kernel may read them."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from dnnkit.backends.gpu import modules
from dnnkit.backends.gpu.capture import allowing_setup, is_capturing
from dnnkit.backends.gpu.card import Card


class Table:
    def __init__(self, words: np.ndarray, card: Card) -> None:
        self._tensor, self._index = _upload(words, card), card.index
        self._streams: set[int] = set()

    def address(self) -> int:
        """For a launch on the current stream."""
        if is_capturing(self._index):
            modules.captured.add(self)
        elif (stream := torch._C._cuda_getCurrentRawStream(self._index)) not in self._streams:
            self._tensor.record_stream(torch.cuda.current_stream(self._index))
            self._streams.add(stream)
        return self._tensor.data_ptr()


def _upload(words: np.ndarray, card: Card) -> Any:
    """On a stream of its own, so that it neither waits for the caller's work nor becomes part of a graph."""
    current = torch.cuda.current_stream(card.index)
    if not torch._C._cuda_getCurrentRawStream(card.index):
        return _copy(words, card, current)
    # torch.compile warms a graph up on a side stream, and takes all that this thread allocates meanwhile into the
    # graph's pool, where nothing may outlive the call.
    return _other_thread().submit(_copy, words, card, current).result()


@functools.cache
def _other_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "dnnkit-tables")


def _copy(words: np.ndarray, card: Card, current: Any) -> Any:
    with allowing_setup(card):
        side = next(stream for stream in _side_streams(card.index) if stream != current)
        with torch.cuda.stream(side):
            return torch.from_numpy(words).to(side.device)


@functools.cache
def _side_streams(index: int) -> tuple[Any, Any]:
    """Two, because PyTorch takes streams from a pool, and may have given one of them to the caller."""
    return torch.cuda.Stream(index, priority=-1), torch.cuda.Stream(index, priority=-1)
