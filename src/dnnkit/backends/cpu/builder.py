"""Writes functions in LLVM's language. Python's `for` unrolls; `Builder.loop` is a loop in the generated code."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from dnnkit.backends.cpu.targets import Target
from dnnkit.backends.cpu.values import BOOL, F32, I32, I64, POINTER, VOID, Index, Operand, Type, Value

# Whole 512-bit registers, and no calls to a C library that would have to be linked.
_ATTRIBUTES = 'noinline nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" "no-builtins"'


class Module:
    """Functions that are compiled together."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.functions: dict[str, Builder] = {}
        self.declarations: set[str] = set()
        self.arguments: list[str] = []  # the names of a kernel's run-time arguments, in the order that it expects

    def text(self) -> str:
        return "\n".join([*sorted(self.declarations), *(function.text() for function in self.functions.values())])


class Variable:
    """A value that can change. It is a stack slot here, and a register once compiled, unless `in_memory`."""

    def __init__(self, builder: "Builder", initial: Value, *, in_memory: bool = False) -> None:
        self._builder, self._type, self._slot = builder, initial.type, builder.allocate(str(initial.type))
        self._in_memory = in_memory
        self.set(initial)

    def get(self) -> Value:
        return self._builder.load(self._type, self._slot, again=self._in_memory)

    def set(self, value: Operand) -> None:
        self._builder.store(self._builder.constant(self._type, value), self._slot)


class Builder:
    """One function."""

    def __init__(self, module: Module, name: str, parameters: Sequence[Type], returns: Type = VOID) -> None:
        self.module, self.target, self.name, self.returns = module, module.target, name, returns
        self.parameters = [Value(self, type, f"%p{index}") for index, type in enumerate(parameters)]
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._names = 0
        module.functions[name] = self

    def text(self) -> str:
        head = f"define dso_local {self.returns} @{self.name}({', '.join(map(str, self.parameters))}) {_ATTRIBUTES} {{"
        return "\n".join([head, *self._slots, *self._lines, "ret void" if self.returns == VOID else "unreachable", "}"])

    def _fresh(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def emit(self, type: Type, instruction: str) -> Value:
        result = Value(self, type, f"%{self._fresh()}")
        self._lines.append(instruction if type == VOID else f"{result.name} = {instruction}")
        return result

    # Values

    def constant(self, type: Type, value: Operand) -> Value:
        """A number in every lane. A Value passes through."""
        if isinstance(value, Value):
            return value
        if type.lanes:
            return Value(self, type, f"splat ({self.constant(type.times(0), value)})")
        if type.is_float:
            rounded = struct.unpack("f", struct.pack("f", value))[0] if type == F32 else value
            return Value(self, type, "0x" + struct.pack(">d", rounded).hex())
        return Value(self, type, str(int(value)))

    def index(self, value: Index) -> Value:
        return self.constant(I64, value)

    def variable(self, initial: Index) -> Variable:
        return Variable(self, self.index(initial))

    def convert(self, value: Value, type: Type, *, signed: bool = False) -> Value:
        """The same number in another type. Integers widen as unsigned by default, and become floats as signed."""
        if value.type == type:
            return value
        if type.is_float != value.type.is_float:
            return self.emit(type, f"{'sitofp' if type.is_float else 'fptosi'} {value} to {type}")
        wider, narrower = ("fpext", "fptrunc") if type.is_float else ("sext" if signed else "zext", "trunc")
        return self.emit(type, f"{wider if type.bits > value.type.bits else narrower} {value} to {type}")

    def reinterpret(self, value: Value, type: Type) -> Value:
        cast = "inttoptr" if type == POINTER else "ptrtoint" if value.type == POINTER else "bitcast"
        return value if value.type == type else self.emit(type, f"{cast} {value} to {type}")

    def select(self, condition: Value, then: Operand, otherwise: Operand) -> Value:
        type = next((each.type for each in (then, otherwise) if isinstance(each, Value)), I64)
        return self.emit(type, f"select {condition}, {self.constant(type, then)}, {self.constant(type, otherwise)}")

    def at_most(self, value: Value, bound: Operand) -> Value:
        """NaN stays NaN."""
        return self.select(value > bound, bound, value)

    def at_least(self, value: Value, bound: Operand) -> Value:
        """NaN stays NaN."""
        return self.select(value < bound, bound, value)

    def clamp(self, value: Value, low: Operand, high: Operand) -> Value:
        return self.at_most(self.at_least(value, low), high)

    def signed_shift(self, value: Value, bits: int) -> Value:
        """To the right, keeping the sign."""
        return self.emit(value.type, f"ashr {value}, {self.constant(value.type, bits).name}")

    def fma(self, x: Value, y: Operand, z: Operand) -> Value:
        """x * y + z, rounded once where the target can."""
        return self.math("fmuladd", x, y, z)

    def math(self, name: str, x: Value, *rest: Operand) -> Value:
        """One of LLVM's lane-by-lane intrinsics, such as fabs or copysign."""
        suffix = f"v{x.type.lanes}" * bool(x.type.lanes) + f"{'f' if x.type.is_float else 'i'}{x.type.bits}"
        return self.intrinsic(x.type, f"{name}.{suffix}", x, *(self.constant(x.type, each) for each in rest))

    def settled(self, x: Value) -> Value:
        """The same vector, computed before any later load that is made `again`. It costs no instruction."""
        register = "v" if self.target.architecture == "x86_64" else "w"
        return self.emit(x.type, f'call {x.type} asm sideeffect "", "={register},0"({x})')

    # Lanes

    def shuffle(self, x: Value, order: Sequence[int], y: Value | None = None) -> Value:
        """Lane i is lane order[i] of `x` followed by `y`, which by default is zeros."""
        y = self.constant(x.type, 0) if y is None else y
        picks = ", ".join(f"i32 {lane}" for lane in order)
        return self.emit(x.type.times(len(order)), f"shufflevector {x}, {y}, {I32.times(len(order))} <{picks}>")

    def resize(self, x: Value, lanes: int) -> Value:
        """The first lanes, followed by zeros if there are too few."""
        return x if x.type.lanes == lanes else self.shuffle(x, [min(lane, x.type.lanes) for lane in range(lanes)])

    def concatenate(self, parts: Sequence[Value]) -> Value:
        if len(parts) == 1:
            return parts[0]
        half = (len(parts) + 1) // 2
        left, right = self.concatenate(parts[:half]), self.concatenate(parts[half:])
        return self.shuffle(left, range(left.type.lanes + right.type.lanes), self.resize(right, left.type.lanes))

    def vector(self, scalars: Sequence[Value]) -> Value:
        result = Value(self, scalars[0].type.times(len(scalars)), "poison")
        for lane, scalar in enumerate(scalars):
            result = self.emit(result.type, f"insertelement {result}, {scalar}, i32 {lane}")
        return result

    def any(self, conditions: Value) -> Value:
        return self.intrinsic(BOOL, f"vector.reduce.or.v{conditions.type.lanes}i1", conditions)

    def lane(self, x: Value, lane: int) -> Value:
        return self.emit(x.type.times(0), f"extractelement {x}, i32 {lane}")

    def broadcast(self, scalar: Value, lanes: int) -> Value:
        return self.shuffle(self.vector([scalar]), [0] * lanes)

    # Memory. Nothing needs to be aligned, except for atomics.

    def allocate(self, type: str) -> Value:
        slot = Value(self, POINTER, f"%{self._fresh()}")
        self._slots.append(f"{slot.name} = alloca {type}")
        return slot

    def stack(self, size: Index) -> Value:
        """Bytes that last until the function returns, starting on a cache line."""
        if isinstance(size, Value):
            return self.emit(POINTER, f"alloca i8, {size}, align 64")
        return self.allocate(f"[{size} x i8], align 64")

    def load(self, type: Type, address: Value, *, again: bool = False) -> Value:
        """With `again`, the compiler does not keep an earlier load of the same address in a register instead."""
        return self.emit(type, f"load {'volatile ' * again}{type}, {address}, align 1")

    def store(self, value: Value, address: Value) -> None:
        self.emit(VOID, f"store {value}, {address}, align 1")

    def stream(self, value: Value, address: Value) -> None:
        """Store a vector past the caches, at a multiple of its size or of a cache line. `end_streams` must follow."""
        alignment = min(value.type.lanes * value.type.bits // 8, 64)
        self.emit(VOID, f"store {value}, {address}, align {alignment}, !nontemporal !{{i32 1}}")

    def end_streams(self) -> None:
        """On x86, no release store orders them."""
        if self.target.architecture == "x86_64":
            self.intrinsic(VOID, "x86.sse.sfence")

    def prefetch(self, address: Value, *, level: int = 2) -> None:
        """Towards that level of the cache. Any address is harmless."""
        self.intrinsic(VOID, "prefetch.p0", address, *(self.constant(I32, flag) for flag in (0, 4 - level, 1)))

    def atomic_load(self, address: Value) -> Value:
        return self.emit(I64, f"load atomic i64, {address} acquire, align 8")

    def atomic_store(self, value: Index, address: Value) -> None:
        self.emit(VOID, f"store atomic {self.index(value)}, {address} release, align 8")

    def atomic_add(self, address: Value, amount: Index) -> Value:
        """Gives the value from before."""
        return self.emit(I64, f"atomicrmw add {address}, {self.index(amount)} monotonic")

    def atomic_replace(self, address: Value, expected: Index, value: Index) -> Value:
        """Gives whether it found `expected` there, and so replaced it."""
        pair = Type("{i64, i1}")
        outcome = self.emit(pair, f"cmpxchg {address}, {self.index(expected)}, {self.index(value)} acq_rel acquire")
        return self.emit(BOOL, f"extractvalue {outcome}, 1")

    # Calls

    def address_of(self, function: "Builder") -> Value:
        return Value(self, POINTER, f"@{function.name}")

    def call(self, returns: Type, callee: Value, *arguments: Value) -> Value:
        return self.emit(returns, f"call {returns} {callee.name}({', '.join(map(str, arguments))})")

    def intrinsic(self, returns: Type, name: str, *arguments: Value) -> Value:
        self.module.declarations.add(f"declare {returns} @llvm.{name}({', '.join(str(a.type) for a in arguments)})")
        return self.call(returns, Value(self, POINTER, f"@llvm.{name}"), *arguments)

    def give(self, result: Operand) -> None:
        """Return from the function."""
        self._lines += [f"ret {self.constant(self.returns, result)}", f"{self._fresh()}:"]

    # Control flow

    def _jump(self, to: str, *, next: str) -> None:
        self._lines += [f"br label %{to}", f"{next}:"]

    def _branch(self, condition: Value, then: str, otherwise: str, *, next: str) -> None:
        self._lines += [f"br {condition}, label %{then}, label %{otherwise}", f"{next}:"]

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        then, done = self._fresh(), self._fresh()
        self._branch(condition, then, done, next=then)
        yield
        self._jump(done, next=done)

    def either(self, condition: Value) -> Iterator[bool]:
        """`for taken in b.either(c)` emits its body twice: as the `if` branch, then as the `else` branch."""
        then, otherwise, done = self._fresh(), self._fresh(), self._fresh()
        self._branch(condition, then, otherwise, next=then)
        yield True
        self._jump(done, next=otherwise)
        yield False
        self._jump(done, next=done)

    @contextmanager
    def loop(self, stop: Index, step: Index = 1) -> Iterator[Value]:
        """`for i in range(0, stop, step)`."""
        if isinstance(stop, int) and isinstance(step, int) and 0 < stop <= step:
            yield self.index(0)
            return
        counter, body, done = self.variable(0), self._fresh(), self._fresh()
        if isinstance(stop, int) and stop > 0:
            self._jump(body, next=body)
        else:
            self._branch(self.index(stop) > 0, body, done, next=body)
        i = counter.get()
        yield i
        counter.set(i + step)
        self._branch(counter.get() < stop, body, done, next=done)

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """An endless loop. It yields `leave_if(condition)`."""
        top, done = self._fresh(), self._fresh()

        def leave_if(condition: Value) -> None:
            stay = self._fresh()
            self._branch(condition, done, stay, next=stay)

        self._jump(top, next=top)
        yield leave_if
        self._jump(top, next=done)

    def nest(self, counts: Sequence[Index]) -> Iterator[tuple[Value, ...]]:
        """`for i, j in b.nest([m, n])` emits its body once, inside a loop for each count."""
        if not counts:
            yield ()
            return
        with self.loop(counts[0]) as i:
            for rest in self.nest(counts[1:]):
                yield i, *rest

    def pieces(self, total: int, size: int, *, unroll: int = 1) -> Iterator[tuple[Index, int]]:
        """The start and length of each piece of `total`. Whole pieces share a loop, if there are over `unroll`."""
        whole = total - total % size
        if whole > unroll * size:
            with self.loop(whole, size) as start:
                yield start, size
        else:
            yield from ((start, size) for start in range(0, whole, size))
        if whole < total:
            yield whole, total - whole

    def piece_length(self, index: Value, total: int, size: int) -> Iterator[int]:
        """The length of piece `index` of `total`. The body is emitted once more if the last piece is shorter."""
        if total % size == 0 or total < size:
            yield min(total, size)
        else:
            for whole in self.either(index < total // size):
                yield size if whole else total % size

    # The processor's state

    def ticks(self) -> Value:
        """A clock of unknown but steady rate."""
        return self.intrinsic(I64, "readcyclecounter")

    def pause(self) -> None:
        """Idle for some tens of cycles, while waiting on another thread."""
        if self.target.architecture == "x86_64":
            self.intrinsic(VOID, "x86.sse2.pause")
        else:
            self.intrinsic(VOID, "aarch64.isb", self.constant(I32, 15))

    @contextmanager
    def float_mode(self, flush_subnormals: Value) -> Iterator[None]:
        """Round to nearest and trap on nothing, whatever the thread's own mode, which comes back afterwards."""
        if self.target.architecture == "x86_64":
            before, wanted = self.stack(4), self.stack(4)
            self.store(self.convert(self.select(flush_subnormals, 0x9FC0, 0x1F80), I32), wanted)
            self.intrinsic(VOID, "x86.sse.stmxcsr", before)
            self.intrinsic(VOID, "x86.sse.ldmxcsr", wanted)
            yield
            self.intrinsic(VOID, "x86.sse.ldmxcsr", before)
        else:
            before = self.intrinsic(I64, "aarch64.get.fpcr")
            self.intrinsic(VOID, "aarch64.set.fpcr", self.select(flush_subnormals, 1 << 24, 0))
            yield
            self.intrinsic(VOID, "aarch64.set.fpcr", before)
