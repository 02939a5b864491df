"""A GPU without a card: PyTorch's CPU tensors count as its arrays, and Triton's interpreter runs its kernels."""

from dataclasses import replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from dnnkit.backends.gpu import card, grid, launch, table
from dnnkit.backends.gpu.arguments import Pointer, Scalar, map_leaves
from dnnkit.backends.gpu.program import Program
from dnnkit.core.arrays import describe, is_tensor, unpacked
from dnnkit.core.spec import Device
from dnnkit.dispatch import primitive
from dnnkit.ops.conv.gpu.transforms import points

# An A100 cut down, so that small problems get the large tiles. The interpreter cannot run what is Hopper's alone.
CARD = card.Card(0, "cuda", 80, multiprocessors=1, shared_bytes=163 << 10)

_NUMPY_TYPES = {"i32": np.int32, "i64": np.int64, "fp32": np.float32, "fp64": np.float64}


def install(monkeypatch):
    monkeypatch.setattr(primitive, "describe", _describe)
    monkeypatch.setattr(card, "_detect", lambda index: CARD)
    monkeypatch.setattr(launch, "CudaLauncher", Launcher)
    monkeypatch.setattr(Program, "compile_ahead", lambda self, card: None)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0, raising=False)
    monkeypatch.setattr(card.Card, "runs_ptx", False)
    monkeypatch.setattr(table, "_upload", lambda words, card: torch.from_numpy(words))
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda self, stream: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index=None: SimpleNamespace(synchronize=lambda: None))

    # Its time goes by the number of programs, and Winograd's are many and long.
    monkeypatch.setattr(points, "LANES", 1024)

    # The arguments arrive converted, and constants must stay constants.
    monkeypatch.setattr(interpreter, "_implicit_cvt", lambda argument: argument)
    # Triton patches its whole language again on each call of a helper, which would be most of the time taken.
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", lambda self, *a, **k: self.rewrite()(*a, **k))
    monkeypatch.setattr(interpreter, "_patch_lang", _patch_language)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", _dot)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_splat", _splat)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_fp_trunc", _narrow)
    # A card's plain maximum passes over NaN, and the interpreter's would keep it.
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_maxnumf", lambda s, a, b: s.binary_op(a, b, np.fmax))
    # Its checks for overflow are most of the cost of integer arithmetic, and report nothing outside its debug mode.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))


class Launcher:
    def __init__(self, program, card):
        self._program = program

    def __call__(self, addresses, stream):
        def value(argument):
            if not isinstance(argument, Pointer | Scalar):
                return argument
            number = addresses[argument.slot] if isinstance(argument, Pointer) else argument.value
            assert argument.multiple == 1 or number % argument.multiple == 0, "the compiler was promised a divisor"
            kind = tl.str_to_ty(argument.type, None)
            data = np.array([number], _NUMPY_TYPES.get(argument.type, np.uint64))
            return tl.tensor(interpreter.TensorHandle(data, kind), kind)

        with np.errstate(all="ignore"):
            self._program.kernel[grid.dimensions(self._program.count)](*map_leaves(value, self._program.ordered))


def _describe(name, array):
    spec = describe(name, array)
    if not is_tensor(tensor := unpacked(array)):
        return spec
    return replace(spec, device=Device("gpu"), aligned=tensor.data_ptr() % 16 == 0)


def _patch_language(function, patch=interpreter._patch_lang):
    # Triton looks for its language among a function's globals, and its own helpers know it as `core`.
    scope = patch(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    # Triton 3.6 calls int() on an array of one element, which NumPy 2.4 refuses.
    scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
    return scope


def _dot(self, a, b, sums, *options):
    """The interpreter keeps bfloat16 as integers, and would multiply those."""
    left, right = (t.data.view(ml_dtypes.bfloat16) if t.dtype.scalar == tl.bfloat16 else t.data for t in (a, b))
    kind = sums.data.dtype
    return interpreter.TensorHandle(left.astype(kind) @ right.astype(kind) + sums.data, sums.dtype.scalar)


def _narrow(self, value, kind):
    """The interpreter would cut float32 short to make bfloat16, where a card rounds it."""
    if kind.scalar != tl.bfloat16:
        return self.cast_impl(value, kind)
    return interpreter.TensorHandle(value.data.astype(ml_dtypes.bfloat16).view(np.uint16), kind.scalar)


def _splat(self, block, scalar):
    """The interpreter gives the result of a comparison the type of its operands, and would convert it to that."""
    return interpreter.TensorHandle(np.full(block.shape, scalar.data.flat[0]), block.scalar)
