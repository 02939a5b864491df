"""Packed forms of parameters, kept until the parameters change or are freed.

A change shows in a tensor's version counter, with two exceptions: fused optimizers and PyTorch's own batch norm write
without raising it. So optimizer steps are counted here, and statistics on the CPU are compared.
"""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from dnnkit.torch.functional.dispatching import PLAIN_TENSORS


class _Entry(NamedTuple):
    form: Any
    versions: list[int]
    statistics: list[Tensor]
    addresses: frozenset[int]
    watchers: list[Any]  # which remove it when a tensor's memory is freed, before its address can be used again


_entries: dict[Hashable, _Entry] = {}


def kept(
    options: Hashable, tensors: Sequence[Tensor | None], make: Callable[[], Any], statistics: Sequence[Tensor] = ()
) -> Any:
    """The result of `make`, which follows from these `options` and `tensors`. The `statistics` are among those."""
    given = [each for each in tensors if each is not None]
    if any(map(Tensor.is_inference, given)):  # which have no version counter
        return make()
    key = options, given[0].shape, given[0].stride(), *[None if each is None else each.data_ptr() for each in tensors]
    versions, entry = [each._version for each in given], _entries.get(key)
    if entry and entry.versions == versions and all(map(torch.equal, entry.statistics, statistics)):
        return entry.form
    _watch_optimizers()
    _entries.pop(key, None)
    drop = functools.partial(_entries.pop, key)
    watchers = [weakref.ref(each.untyped_storage(), drop) for each in given]
    copies = [each.clone() for each in statistics if each.is_cpu]
    entry = _entries[key] = _Entry(make(), versions, copies, frozenset(each.data_ptr() for each in given), watchers)
    return entry.form


def forget(tensors: Any) -> None:
    if _entries:
        changed = {each.data_ptr() for each in tensors if type(each) in PLAIN_TENSORS and not each.is_sparse}
        for key, entry in list(_entries.items()):
            if not changed.isdisjoint(entry.addresses):
                _entries.pop(key, None)


@functools.cache
def _watch_optimizers() -> None:
    @torch._disable_dynamo
    def after_step(optimizer: Any, *arguments: Any) -> None:
        forget(each for group in optimizer.param_groups for each in group["params"])

    register_optimizer_step_post_hook(after_step)
