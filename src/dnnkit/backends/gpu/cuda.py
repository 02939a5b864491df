"""Launching a compiled kernel through NVIDIA's driver.

Triton's own launcher converts every argument and encodes every tensor map on each call, and is built with a C
compiler. Here the arguments are laid out once, and a call changes only the addresses and the stream.
"""

import ctypes
import functools
import math
import threading
from collections.abc import Sequence
from ctypes import byref, c_int, c_uint, c_uint64, c_void_p
from typing import Any

from dnnkit.backends.gpu import driver, grid, modules
from dnnkit.backends.gpu.arguments import Pointer, Scalar, TensorMap, leaves
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.program import Program
from dnnkit.core.arrays import aligned_bytes
from dnnkit.core.errors import Unsupported

_SCALARS: dict[str, Any] = {
    "i32": ctypes.c_int32,
    "i64": ctypes.c_int64,
    "fp32": ctypes.c_float,
    "fp64": ctypes.c_double,
}
# Triton appends pointers to scratch, which these kernels do not use. It has 2; the driver ignores any to spare.
_SCRATCH_POINTERS = 8

# From cuda.h.
_LAUNCH_COOPERATIVE, _LAUNCH_PROGRAMMATIC_STREAM_SERIALIZATION = 2, 6
_TENSOR_MAP_BYTES = 128
_TENSOR_MAP_UINT16 = 1
_INTERLEAVE_NONE, _SWIZZLE_128B, _L2_PROMOTION_128B, _FILL_ZEROS = 0, 3, 2, 0


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_uint64), ("value", c_int * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", c_uint),
    )


class CudaLauncher:
    """Queues one program. The driver copies the parameters during the launch, so a lock lets threads share them."""

    def __init__(self, program: Program, card: Card) -> None:
        compiled = program.compile(card)
        if any(getattr(compiled.metadata, f"{kind}_scratch_size", 0) for kind in ("global", "profile")):
            raise Unsupported(f"{compiled.name} needs scratch memory from Triton's launcher, as under its profiler")
        self._context = driver.primary_context(card.index)
        self._module = modules.load(card.index, compiled.name, compiled.kernel, compiled.metadata.shared)
        wishes = {
            _LAUNCH_COOPERATIVE: program.cooperates,
            _LAUNCH_PROGRAMMATIC_STREAM_SERIALIZATION: program.arguments["grid"].chained,
        }
        attributes = [_Attribute(name, (1,)) for name, is_wished in wishes.items() if is_wished]
        self._config = _Config(
            grid=grid.dimensions(program.count),
            block=(card.warp_size * compiled.metadata.num_warps, 1, 1),
            shared_bytes=compiled.metadata.shared,
            attributes=(_Attribute * len(wishes))(*attributes),
            attribute_count=len(attributes),
        )
        self._pointers: list[tuple[int, Any]] = []
        self._maps: list[_EncodedMap] = []
        self._cells = [cell for _, leaf in leaves(program.ordered) for cell in self._lay_out(leaf)]
        self._cells += [c_void_p() for _ in range(_SCRATCH_POINTERS)]
        parameters = (c_void_p * len(self._cells))(*map(ctypes.addressof, self._cells))

        self._lock, self._current = threading.Lock(), c_void_p()
        self._read_context = functools.partial(driver.library().cuCtxGetCurrent, byref(self._current))
        self._launch = functools.partial(
            driver.library().cuLaunchKernelEx, byref(self._config), self._module.function, parameters, None
        )

    def __call__(self, addresses: Sequence[int], stream: int) -> None:
        with self._lock:
            self._read_context()
            if self._current.value == self._context.value:
                self._queue(addresses, stream)
            else:  # The thread has another device current, or has not used one yet.
                with driver.entered(self._context):
                    self._queue(addresses, stream)

    def repeat(self, addresses: Sequence[int], stream: int, place: int, count: int) -> None:
        """So many launches, with the number at `place` one higher on each. All else is filled in only once."""
        (number,) = (cell for slot, cell in self._pointers if slot == place)
        with self._lock, driver.entered(self._context):
            self._queue(addresses, stream)
            for number.value in range(addresses[place] + 1, addresses[place] + count):
                if status := self._launch():
                    driver.check(status)

    def _queue(self, addresses: Sequence[int], stream: int) -> None:
        for slot, cell in self._pointers:
            cell.value = addresses[slot]
        for encoded in self._maps:
            if encoded.address != addresses[encoded.slot]:
                encoded.point_at(addresses[encoded.slot])
        if stream:  # The default stream cannot be captured.
            modules.keep_if_captured(self._module)
        self._config.stream = stream
        if status := self._launch():
            driver.check(status)

    def _lay_out(self, argument: Any) -> list[Any]:
        """The kernel parameters that carry `argument`."""
        if isinstance(argument, Scalar):
            return [_SCALARS[argument.type](argument.value)]
        if isinstance(argument, Pointer):
            self._pointers.append((argument.slot, cell := _SCALARS.get(argument.type, c_void_p)()))
            return [cell]
        if isinstance(argument, TensorMap):
            self._maps.append(encoded := _EncodedMap(argument))
            steps = [c_uint64(stride // argument.dtype.size) for stride in argument.strides]
            return [encoded.cell, *map(c_int, argument.shape), *steps]
        return []


class _EncodedMap:
    """A CUtensorMap of 16-bit elements, whose rows in shared memory are 128 bytes and swizzled."""

    __slots__ = ("_encode", "_replace", "_start", "address", "cell", "slot")

    def __init__(self, described: TensorMap) -> None:
        self.slot, self.address, self._start = described.slot, 0, c_void_p()
        memory = aligned_bytes(_TENSOR_MAP_BYTES)
        self.cell = (ctypes.c_byte * _TENSOR_MAP_BYTES).from_buffer(memory.data)
        reach = [math.prod(pair) for pair in zip(described.box, described.spacing)]
        self._replace = functools.partial(driver.library().cuTensorMapReplaceAddress, self.cell, self._start)
        self._encode = functools.partial(
            driver.library().cuTensorMapEncodeTiled,
            self.cell,
            _TENSOR_MAP_UINT16,
            len(described.shape),
            self._start,
            _innermost_first(c_uint64, described.shape),
            _innermost_first(c_uint64, described.strides[:-1]),
            _innermost_first(c_uint, reach),
            _innermost_first(c_uint, described.spacing),
            *(_INTERLEAVE_NONE, _SWIZZLE_128B, _L2_PROMOTION_128B, _FILL_ZEROS),
        )

    def point_at(self, address: int) -> None:
        before, self.address, self._start.value = self.address, 0, address  # Ctrl-C must not leave the old address.
        if status := self._replace() if before else self._encode():
            driver.check(status)
        self.address = address


def _innermost_first(kind: Any, values: Sequence[int]) -> Any:
    return (kind * len(values))(*reversed(values))
