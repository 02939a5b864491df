"""Telling, from its bytecode, whether a module's code can run on Values.

It can if it does nothing but call its own modules and methods, and well-known functions of PyTorch. Then it has no way
to keep a Value, to ask for its type, or to change autocast or gradient mode under a step that is waiting.
"""

import builtins
import dis
import functools
import inspect
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

PLAIN = (int, float, str, type(None), torch.dtype, torch.device)

_BUILTINS = (len, range, enumerate, zip, reversed, int, float, bool, ValueError, AssertionError)
_NAMESPACES = (torch, nn, nn.functional)
_FUNCTIONS = {
    *(
        name
        for name in dir(nn.functional)
        if name[0] != "_" and isinstance(getattr(nn.functional, name), FunctionType | type(torch.conv2d))
    ),
    *(
        "add",
        "sub",
        "mul",
        "div",
        "cat",
        "concat",
        "stack",
        "flatten",
        "mean",
        "sum",
        "clamp",
        "chunk",
        "split",
        "matmul",
    ),
    *("transpose", "permute", "reshape", "squeeze", "unsqueeze", "exp", "abs", "sqrt", "max", "min", "argmax"),
} - {"has_torch_function", "has_torch_function_unary", "has_torch_function_variadic", "handle_torch_function"}
_TENSOR_NAMES = {
    *("size", "shape", "dim", "ndim", "dtype", "device", "view", "view_as", "contiguous", "expand", "expand_as", "to"),
    *("float", "type_as", "clone", "detach", "add_", "mul_", "relu_", "sigmoid_"),
}
_KNOWN_NAMES = _FUNCTIONS | _TENSOR_NAMES | {"values", "items"}
_FORBIDDEN = (
    "STORE_ATTR",
    "STORE_GLOBAL",
    "STORE_SUBSCR",
    "STORE_SLICE",
    "DELETE_ATTR",
    "IMPORT_NAME",
    "MAKE_FUNCTION",
)
_LEAF_FILES = tuple(
    f"torch.nn.modules.{name}"
    for name in (
        "conv",
        "batchnorm",
        "activation",
        "pooling",
        "normalization",
        "dropout",
        "linear",
        "flatten",
        "upsampling",
    )
)
_MAY_DIFFER = ("__init__", "reset_parameters", "extra_repr", "__getstate__", "__deepcopy__")


def _is_leaf(kind: Any) -> bool:
    """Whether it is one of PyTorch's simple layers, whose code may take a Value as its only input."""
    base = next(each for each in kind.__mro__ if each.__module__.startswith("torch.nn.modules."))
    own = (
        name
        for each in kind.__mro__[: kind.__mro__.index(base)]
        for name, member in vars(each).items()
        if callable(member)
    )
    if any(hasattr(base, name) and name not in _MAY_DIFFER for name in own):
        return False
    is_simple = not issubclass(kind, nn.MultiheadAttention | nn.SyncBatchNorm | nn.Bilinear)
    return is_simple and base.__module__ in _LEAF_FILES and kind.forward.__module__ in _LEAF_FILES


is_leaf: Callable[[type], bool] = functools.cache(_is_leaf)


def transparent_methods(module: nn.Module) -> frozenset[str] | None:
    """`forward` and the methods that it calls, if they are all transparent."""
    kind, methods = type(module), ["forward"]
    for method in (getattr(kind, name) for name in methods if kind.forward is not nn.Sequential.forward):
        if not isinstance(method, FunctionType) or (names := _unknown_names(method)) is None:
            return None
        for name in names.difference(methods):
            if isinstance(inspect.getattr_static(kind, name, None), FunctionType):
                methods.append(name)
            elif name not in dir(module) or not (hasattr(kind, name) or _is_safe(getattr(module, name))):
                return None
    return frozenset(methods)


def _is_safe(attribute: Any) -> bool:
    """A function that it holds is called as unknown code."""
    if type(attribute) is tuple:
        return all(isinstance(each, PLAIN) for each in attribute)
    return isinstance(attribute, (nn.Module, Tensor, *PLAIN)) or callable(attribute)


@functools.cache
def _unknown_names(function: FunctionType) -> frozenset[str] | None:
    """The attributes that it reads, and that must be the module's own. None if it is opaque anyway."""
    code, names = function.__code__, set()
    if code.co_freevars or code.co_cellvars or code.co_exceptiontable:  # The last is from `with` and `try`.
        return None
    found = None  # the global that the last instructions named
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        reads_attribute = operation in ("LOAD_ATTR", "LOAD_METHOD")
        if operation == "EXTENDED_ARG":
            continue
        if isinstance(found, ModuleType):
            if not reads_attribute or not _is_known(found := getattr(found, name, ...)):
                return None
        elif operation == "LOAD_GLOBAL":
            if not _is_known(found := function.__globals__.get(name, getattr(builtins, name, ...))):
                return None
        elif operation in _FORBIDDEN or "YIELD" in operation:
            return None
        elif reads_attribute and name not in _KNOWN_NAMES:
            names.add(name)
    return frozenset(names)


def _is_known(found: Any) -> bool:
    name = getattr(found, "__name__", "")
    functions = [getattr(namespace, name, None) for namespace in _NAMESPACES] if name in _FUNCTIONS else []
    return isinstance(found, PLAIN) or any(found is each for each in (*_NAMESPACES, *_BUILTINS, *functions))
