"""`explain`."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from dnnkit.torch.acceleration import INSTALLED, accelerate, check_model
from dnnkit.torch.fusion import records, recurrent
from dnnkit.torch.fusion.records import Log, Record
from dnnkit.torch.fusion.steps import RECOGNISERS
from dnnkit.torch.fusion.values import Value, mapped
from dnnkit.torch.transparency import is_leaf

_HEADINGS = ("module", "operations", "runs on", "why")
_LAYERS = ("conv", "batch_norm", "pool", "local_response_norm")
_UNSEEN = "it is called from code that accelerate cannot follow; torch.compile can"


class Explanation(str):
    """The table of `explain`, as text. Each of its `records` has a `module`, `operations`, `runs_on` and `reason`."""

    records: tuple[Record, ...]

    def __new__(cls, found: Sequence[Record]) -> Self:
        rows = [_HEADINGS, *((r.module or "(the model)", " + ".join(r.operations), r.runs_on, r.reason) for r in found)]
        widths = [max(map(len, column)) for column in zip(*rows)]
        counts = Counter(record.runs_on for record in found for _ in record.operations)
        calls = sum(record.runs_on == "dnnkit" for record in found)
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        summary = (
            f"dnnkit runs {counts['dnnkit']} operations in {calls} calls, and {counts['PyTorch']} stay with PyTorch."
        )
        table = super().__new__(cls, "\n".join([*lines, "", summary]))
        table.records = tuple(found)
        return table

    def __getnewargs__(self) -> tuple[Any, ...]:
        return (self.records,)

    def __repr__(self) -> str:
        return str(self)


def explain(model: nn.Module, *inputs: Any, **keywords: Any) -> Explanation:
    """What `accelerate` runs on dnnkit for these inputs, what it fuses, what stays with PyTorch, and why.

    It runs the model once, in its present mode and the present gradient mode. The model, its buffers, the inputs and
    the random state are left as they were.
    """
    model = getattr(model, "_orig_mod", model)  # within torch.compile's wrapper
    check_model(model)
    log = Log({id(module): name for name, module in model.named_modules()})
    inputs, keywords = mapped(torch.clone, Tensor, (inputs, keywords))
    with _borrowed(model), torch.random.fork_rng(sorted({p.device.index for p in model.parameters() if p.is_cuda})):
        for module in accelerate(model).modules():
            if "forward" not in vars(module) and not is_leaf(type(module)):
                vars(module)["forward"] = functools.partial(_named, module)
        token = records.log.set(log)
        try:
            with _Listener(log):
                model(*inputs, **keywords)
        finally:
            records.log.reset(token)
    return Explanation(log.records)


def _named(module: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    with records.within(module, is_transparent=False):
        return type(module).forward(module, *arguments, **keywords)


@contextmanager
def _borrowed(model: nn.Module) -> Iterator[None]:
    """The run writes to copies of the buffers, and the modules get their own `forward` back."""
    states = [(module, dict(vars(module))) for module in model.modules()]
    try:
        for module, state in states:
            buffers = {
                name: each if each is None or is_lazy(each) else each.clone()
                for name, each in state["_buffers"].items()
            }
            vars(module)["_buffers"] = buffers
        yield
    finally:
        for module, state in states:
            for name in (*INSTALLED, "_buffers"):
                vars(module).pop(name, None)
                vars(module).update({name: state[name]} if name in state else {})


class _Listener(TorchFunctionMode):
    """Hears of the calls that reach PyTorch."""

    def __init__(self, log: Log) -> None:
        super().__init__()
        self._log = log

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if Value in types:
            with self:  # The Value's own handler comes next, and makes calls of its own.
                return Value.__torch_function__(function, types, arguments, keywords)
        result, log, name = function(*arguments, **keywords or {}), self._log, function.__name__.strip("_")
        tensors = result if isinstance(result, tuple) else [result]
        if (
            not log.hushed
            and name != "get"
            and any(isinstance(each, Tensor) and each.is_floating_point() for each in tensors)
        ):
            reason = "dnnkit replaces no such operation"
            if function in recurrent.CELLS or (function in RECOGNISERS and any(part in name for part in _LAYERS)):
                reason = _UNSEEN
            elif function in RECOGNISERS:
                reason = "no convolution or batch norm before it can take it" if log.is_transparent else _UNSEEN
            log.records.append(Record(log.module, (name,), "PyTorch", reason))
        return result
