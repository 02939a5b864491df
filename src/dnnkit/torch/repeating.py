"""When a module may play a tape: while neither the module nor the manner of the call has changed."""

import itertools
import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from dnnkit.core import settings
from dnnkit.torch.functional.dispatching import PLAIN_TENSORS, are_plain
from dnnkit.torch.fusion import tape
from dnnkit.torch.hooks import global_hooks, own_hooks

MOST_TAPES = 16  # for each module; the oldest goes first
CALLS_BETWEEN_ATTEMPTS = 64  # after a run that left no tape

_requires_grad = operator.attrgetter("requires_grad")


class Tapes:
    def __init__(self) -> None:
        self._state: _State | None = None
        self._tapes: dict[Hashable, tape.Tape] = {}
        self._rest = 0

    def __reduce__(self) -> Any:
        return Tapes, ()

    def run(self, module: nn.Module, x: Any, walk: Callable[[Any], Any]) -> Any:
        self._rest -= 1
        if not _is_plain_call(x) or (self._rest >= 0 and not self._tapes):
            return walk(x)
        if not (state := self._state) or not state.holds():
            self._tapes, self._state = {}, (state := _State(module))
        device, tapes = x.device, self._tapes
        autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        key = (
            x.shape,
            x.stride(),
            x.dtype,
            x.requires_grad,
            device,
            autocast,
            torch.is_grad_enabled(),
            settings.current(),
        )
        if (known := tapes.get(key)) and (memory := known.loaded(x)):
            return known.play(memory)
        if self._rest >= 0:
            return walk(x)
        token = tape.recorder.set(recorder := tape.Recorder(x, set(map(id, state.tensors))))
        try:
            result = walk(x)
        finally:
            tape.recorder.reset(token)
        if (made := recorder.finish(result)) and state.holds():
            tapes[key] = made
            for old in list(tapes)[:-MOST_TAPES]:
                tapes.pop(old, None)
                self._rest = MOST_TAPES  # The shapes may never repeat, and recording costs more than walking.
        else:
            self._rest = CALLS_BETWEEN_ATTEMPTS
        return result


def _is_plain_call(x: Any) -> bool:
    return (
        are_plain([x])
        and x.layout is torch.strided
        and not x.is_nested
        and (x.is_cpu or (x.is_cuda and not torch.cuda.is_current_stream_capturing()))
        and not torch._C._len_torch_function_stack()
    )


class _State:
    """All that transparent code can read. Checking it runs no Python for each module."""

    def __init__(self, root: nn.Module) -> None:
        modules = self._modules = list(root.modules())
        kinds = {kind for module in modules for kind in type(module).__mro__[:-1]}
        tables = (table for each in modules for table in (vars(each), each._parameters, each._buffers, each._modules))
        self._views = [table.values() for table in (*tables, *map(vars, kinds))]
        self._hooks = [*global_hooks(), *(table for each in modules[1:] for table in own_hooks(each))]
        methods = {
            getattr(type(module), name)
            for module in modules
            for name in getattr(vars(module).get("forward"), "methods", ())
        }
        self._globals = [(method.__globals__, name) for method in methods for name in method.__code__.co_names]
        self._objects = self._present_objects()

        self.tensors = list(filter(_can_watch, self._objects))
        self._marks = self._present_marks()

    def holds(self) -> bool:
        objects = self._present_objects()
        return (
            len(objects) == len(self._objects)
            and all(map(operator.is_, objects, self._objects))
            and not any(self._hooks)
            and self._present_marks() == self._marks
        )

    def _present_objects(self) -> list[Any]:
        members = itertools.chain.from_iterable(self._views)
        return [*members, *map(type, self._modules), *itertools.starmap(dict.get, self._globals)]

    def _present_marks(self) -> list[int]:
        return [*map(_requires_grad, self.tensors), *map(Tensor.data_ptr, self.tensors)]


def _can_watch(found: Any) -> bool:
    return type(found) in PLAIN_TENSORS and found.layout is torch.strided and not found.is_inference()
