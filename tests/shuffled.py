"""A CPU kernel's tasks in a seeded random order, on the calling thread.

Threads take each other's tasks when they run out, so any order is possible, but the odd ones are rare and never repeat.
"""

import ctypes
import random
from unittest import mock

from dnnkit.backends.cpu import launch
from dnnkit.backends.cpu.scheduler import Job

_Kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)
_NextTask = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)


def shuffled_tasks(seed):
    """For the kernels that are built within it. Each of their threads gets its turn, with its own scratch."""
    order = random.Random(seed)

    def run(job_bytes, address_bytes):
        job_memory, addresses = (ctypes.create_string_buffer(each) for each in (job_bytes, address_bytes))
        job, scratch = Job.from_buffer(job_memory), ctypes.c_size_t.from_buffer(addresses).value
        tasks = order.sample(range(job.tasks), job.tasks) if job.threads > 1 else range(job.tasks)
        cuts = [0, *sorted(order.randint(0, job.tasks) for _ in range(job.threads - 1)), job.tasks]
        for thread in range(job.threads):
            own = iter(tasks[cuts[thread] : cuts[thread + 1]])
            queue = _NextTask(lambda queue, own=own: next(own, -1))
            arguments, arrays = ctypes.addressof(job_memory) + ctypes.sizeof(Job), ctypes.addressof(addresses) + 8
            _Kernel(job.kernel)(arguments, arrays, scratch + thread * job.scratch_bytes, ctypes.addressof(queue))

    return mock.patch.object(launch, "_native_launch", lambda: run)
