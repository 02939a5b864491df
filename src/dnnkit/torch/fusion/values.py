"""What stands for a tensor while a model's code runs."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from dnnkit.torch.fusion import records, tape
from dnnkit.torch.fusion.chain import Chain

if TYPE_CHECKING:
    from dnnkit.torch.fusion.scope import Scope

_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor", "lshift", "rshift")
_OPERATORS = (
    *(form + name for name in _BINARY for form in ("", "r", "i")),
    *("neg", "pos", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge", "getitem", "setitem", "contains"),
    *("bool", "int", "float", "index", "len", "format"),
)


class Value:
    """It is no tensor, so it must reach only code that hands it to PyTorch's functions and operators.

    A tensor is `relaid` if it is channels-last here, and would be contiguous in PyTorch. Code that could tell, as by a
    `view`, gets it back contiguous.
    """

    __slots__ = ("__weakref__", "_chain", "_constant", "_relaid", "_scope", "_tensor")

    def __init__(
        self, scope: "Scope", content: Tensor | Chain, *, relaid: bool = False, constant: bool = False
    ) -> None:
        self._scope, self._relaid, self._constant = scope, relaid, constant
        self._chain: Chain | None = content if type(content) is Chain else None
        self._tensor: Any = None if self._chain else content

    def _computed(self) -> Tensor:
        if chain := self._chain:
            self._chain = None
            self._tensor = chain.run()
        return self._tensor

    def _restored(self) -> Tensor:
        tensor = self._computed()
        if self._relaid:
            with records.hushed():
                tensor = self._tensor = tape.perform(Tensor.contiguous, tensor)
            self._relaid = False
        return tensor

    def dim(self) -> int:
        return int((self._chain.x if self._chain else self._tensor).dim())

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        return _first(arguments, keywords or {})._scope.apply(function, arguments, keywords or {})

    def __getattr__(self, name: str) -> Any:
        if callable(method := getattr(Tensor, name, None)):
            return lambda *arguments, **keywords: self._scope.apply(method, (self, *arguments), keywords)
        return self._scope.apply(getattr, (self, name), {})

    def __iter__(self) -> Any:
        return iter(self.unbind())

    __hash__ = object.__hash__


def _operator(method: Any) -> Callable[..., Any]:
    return lambda self, *others: self._scope.apply(method, (self, *others), {})


for _name in filter(lambda name: hasattr(Tensor, name), (f"__{name}__" for name in _OPERATORS)):
    setattr(Value, _name, _operator(getattr(Tensor, _name)))


def mapped(function: Callable[[Any], Any], kind: Any, nest: Any) -> Any:
    """With `function` applied to each instance of `kind` within tuples, lists, dicts and slices.

    A container without one is returned itself, so that a callee's changes to it are not lost.
    """
    if isinstance(nest, kind):
        return function(nest)
    if isinstance(nest, tuple | list):
        items = [mapped(function, kind, each) for each in nest]
        if all(map(lambda new, old: new is old, items, nest)):
            return nest
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    if isinstance(nest, dict):
        values = list(nest.values())
        return nest if (items := mapped(function, kind, values)) is values else _refilled(nest, items)
    if type(nest) is slice:
        return slice(*mapped(function, kind, (nest.start, nest.stop, nest.step)))
    return nest


def _refilled(old: dict[Any, Any], items: list[Any]) -> dict[Any, Any]:
    pairs = dict(zip(old, items))
    return (
        pairs
        if type(old) is dict
        else type(old)(**pairs)
        if all(isinstance(key, str) for key in old)
        else type(old)(pairs)
    )


def _first(*nests: Any) -> Value:
    if nests[0] and type(first := nests[0][0]) is Value:
        return first
    found: list[Value] = []
    mapped(lambda value: found.append(value) or value, Value, nests)  # type: ignore[func-returns-value]
    return found[0]
