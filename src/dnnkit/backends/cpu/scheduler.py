"""The native code that spreads a kernel's tasks over threads.

Each thread starts on its own stretch of the tasks, which keeps neighbours in one cache, and then takes from the
others' stretches. So a worker that is late, busy or missing delays nobody, and the caller alone would finish the job.
"""

import ctypes
from typing import Any, NamedTuple

from dnnkit.backends.cpu.builder import Builder, Module
from dnnkit.backends.cpu.targets import Target
from dnnkit.backends.cpu.values import I32, I64, POINTER, VOID, Type, Value
from dnnkit.core.settings import MOST_THREADS

SPINS = 5000  # pauses before a worker sleeps: some 100 microseconds, which bridge one layer and the next

# What a worker's mailbox holds, if not the address of a call, or that address plus one once it has taken the call.
IDLE, ASLEEP = 0, 1


def _record(name: str, words: str, *more: Any) -> Any:
    fields = [(word, ctypes.c_int64) for word in words.split()]
    return type(name, (ctypes.Structure,), {"_fields_": [*fields, *more]})


Worker = _record("Worker", "mailbox lock pool", ("apart", ctypes.c_char * 104))
Pool = _record(
    "Pool", "workers acquire release give_way omp_parallel omp_thread omp_adopt", ("worker", Worker * MOST_THREADS)
)
Job = _record("Job", "kernel tasks threads omp_team flush_subnormals scratch_bytes pool")  # the arguments follow
_Call = _record("Call", "job addresses stretches")  # the addresses are the scratch's, then the arrays'
_Stretch = _record("Stretch", "next end", ("apart", ctypes.c_char * 48))
_Queue = _record("Queue", "next_task stretches threads owner unvisited")


def _get(record: Value, field: Any, type: Type = I64) -> Value:
    return record.builder.load(type, record + field.offset)


def _set(record: Value, field: Any, value: Value) -> None:
    record.builder.store(value, record + field.offset)


class Scheduler(NamedTuple):
    """Has `launch(job, addresses)` for callers and `serve(worker)` for the pool's threads."""

    target: Target

    def generate(self) -> Module:
        module = Module(self.target)
        work = _work(module, _next_task(module))
        _launch(module, work, _omp_member(module, work))
        _serve(module, work)
        return module


def _next_task(module: Module) -> Builder:
    b = Builder(module, "next_task", [POINTER], I64)
    (queue,) = b.parameters
    with b.repeat() as leave_if:
        owner = _get(queue, _Queue.owner)
        stretch = _get(queue, _Queue.stretches, POINTER) + owner * ctypes.sizeof(_Stretch)
        end = _get(stretch, _Stretch.end)
        with b.when(b.atomic_load(stretch) < end):  # a look first leaves a finished stretch shared between caches
            task = b.atomic_add(stretch, 1)
            with b.when(task < end):
                b.give(task)
        leave_if(_get(queue, _Queue.unvisited).equals(0))
        _set(queue, _Queue.unvisited, _get(queue, _Queue.unvisited) - 1)
        _set(queue, _Queue.owner, b.select(owner.equals(0), _get(queue, _Queue.threads), owner) - 1)
    b.give(-1)
    return b


def _work(module: Module, next_task: Builder) -> Builder:
    b = Builder(module, "work", [POINTER, I64])
    call, thread = b.parameters
    job, addresses = _get(call, _Call.job, POINTER), _get(call, _Call.addresses, POINTER)
    queue = b.stack(ctypes.sizeof(_Queue))
    _set(queue, _Queue.next_task, b.address_of(next_task))
    _set(queue, _Queue.stretches, _get(call, _Call.stretches))
    _set(queue, _Queue.threads, _get(job, Job.threads))
    _set(queue, _Queue.owner, thread)
    _set(queue, _Queue.unvisited, _get(job, Job.threads) - 1)
    scratch = b.load(POINTER, addresses) + thread * _get(job, Job.scratch_bytes)
    with b.float_mode(_get(job, Job.flush_subnormals).differs(0)):
        b.call(VOID, _get(job, Job.kernel, POINTER), job + ctypes.sizeof(Job), addresses + 8, scratch, queue)
    return b


def _omp_member(module: Module, work: Builder) -> Builder:
    b = Builder(module, "omp_member", [POINTER])
    (call,) = b.parameters
    job = _get(call, _Call.job, POINTER)
    thread = b.convert(b.call(I32, _get(_get(job, Job.pool, POINTER), Pool.omp_thread, POINTER)), I64)
    with b.when(thread < _get(job, Job.threads)):
        b.call(VOID, b.address_of(work), call, thread)
    return b


def _launch(module: Module, work: Builder, omp_member: Builder) -> None:
    b = Builder(module, "launch", [POINTER, POINTER])
    job, addresses = b.parameters
    pool, tasks, threads = _get(job, Job.pool, POINTER), _get(job, Job.tasks), _get(job, Job.threads)
    call, stretches = b.stack(ctypes.sizeof(_Call)), b.stack(threads * ctypes.sizeof(_Stretch))
    for field, value in ((_Call.job, job), (_Call.addresses, addresses), (_Call.stretches, stretches)):
        _set(call, field, value)
    with b.loop(threads) as thread:
        stretch = stretches + thread * ctypes.sizeof(_Stretch)
        _set(stretch, _Stretch.next, thread * tasks // threads)
        _set(stretch, _Stretch.end, (thread + 1) * tasks // threads)

    for on_openmp in b.either((threads > 1) & _get(pool, Pool.omp_parallel).differs(0)):
        if on_openmp:
            b.call(I32, _get(pool, Pool.omp_adopt, POINTER))
            team, no_flags = _get(job, Job.omp_team, I32), b.constant(I32, 0)
            b.call(VOID, _get(pool, Pool.omp_parallel, POINTER), b.address_of(omp_member), call, team, no_flags)
        else:
            helpers = b.at_most(threads - 1, _get(pool, Pool.workers))
            _invite(b, pool, helpers, b.reinterpret(call, I64))
            b.call(VOID, b.address_of(work), call, b.index(0))
            _dismiss(b, pool, helpers, b.reinterpret(call, I64))


def _worker(pool: Value, index: Value) -> Value:
    return pool + (index * ctypes.sizeof(Worker) + Pool.worker.offset)


def _invite(b: Builder, pool: Value, helpers: Value, call: Value) -> None:
    """Post the call to each worker that no other caller is using."""
    with b.loop(helpers) as index:
        worker = _worker(pool, index)
        with b.when(~b.atomic_replace(worker, IDLE, call)), b.when(b.atomic_replace(worker, ASLEEP, call)):
            b.call(VOID, _get(pool, Pool.release, POINTER), _get(worker, Worker.lock, POINTER))


def _dismiss(b: Builder, pool: Value, helpers: Value, call: Value) -> None:
    """Take the call back from workers that have not started on it, and wait for those that have."""
    with b.loop(helpers) as index:
        worker, waited = _worker(pool, index), b.variable(0)
        b.atomic_replace(worker, call, IDLE)
        with b.repeat() as leave_if:
            leave_if(b.atomic_load(worker).differs(call + 1))
            b.pause()
            waited.set(waited.get() + 1)
            with b.when(waited.get() > SPINS):  # it may be waiting for this very core
                b.call(I32, _get(pool, Pool.give_way, POINTER))


def _serve(module: Module, work: Builder) -> None:
    b = Builder(module, "serve", [POINTER])
    (worker,) = b.parameters
    pool = _get(worker, Worker.pool, POINTER)
    index = (b.reinterpret(worker, I64) - b.reinterpret(pool, I64) - Pool.worker.offset) // ctypes.sizeof(Worker)
    waited = b.variable(0)
    with b.repeat():
        call = b.atomic_load(worker)
        with b.when(call > ASLEEP), b.when(b.atomic_replace(worker, call, call + 1)):
            b.call(VOID, b.address_of(work), b.reinterpret(call, POINTER), index + 1)
            b.atomic_store(IDLE, worker)
            waited.set(0)
        b.pause()
        waited.set(waited.get() + 1)
        with b.when(waited.get() > SPINS), b.when(b.atomic_replace(worker, IDLE, ASLEEP)):
            b.call(I32, _get(pool, Pool.acquire, POINTER), _get(worker, Worker.lock, POINTER), b.constant(I32, 1))
            waited.set(0)
