"""Runs every distributed case on local processes: python -m tests.pytorch.distributed_ranks BACKEND DEVICE COUNT...

The ranks are forked, so PyTorch is imported once for them all.
"""

import os
import socket
import sys
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.pytorch import distributed_batch_norm_cases, distributed_card_cases, distributed_volume_cases


def run_rank(rank, count, backend, device, store):
    modules = [distributed_batch_norm_cases, distributed_volume_cases]
    if device == "cuda":
        torch.cuda.set_device(0)
        modules = [distributed_card_cases]
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=180), count, rank)
    for module in modules:
        for name, case in vars(module).items():
            if name.startswith("case_"):
                case(rank, count)
    dist.barrier()
    dist.destroy_process_group()


def main(backend, device, *counts):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = loopback
    for count in map(int, counts):
        with tempfile.TemporaryDirectory() as folder:
            arguments = count, backend, device, f"{folder}/store"
            # A forked process cannot use a card if its parent has so much as asked for one.
            method = "spawn" if device == "cuda" else "fork"
            torch.multiprocessing.start_processes(run_rank, arguments, count, start_method=method)
        print(f"{count} ranks passed", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
