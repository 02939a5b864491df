"""Rows as a run would give them, without the run."""

import json
import random
from dataclasses import asdict, replace

from dnnkit.profiler.rows import PeerRow, Row, Run

RUN = Run(
    title="a network",
    date="2026-03-04T05:06:07+00:00",
    machine="Some CPU, avx2, 2 threads",
    system="Linux x86_64",
    versions={"dnnkit": "0.1.0", "torch": "2.13.0"},
)
PEAKS = {"float32": 200.0, "bfloat16": 380.0, "int8": 800.0}
HOSTILE = '</script><img src=x onerror="document.title=1">&amp;\x1b[2J'


def timed(name="layer", seconds=1e-3, *, dtype="float32", work=(10**8, 10**6), bandwidth=50.0, ratio=None, **changes):
    """`work` is its operations and bytes. Without a `dtype`, only memory bounds it."""
    operations, moved = work
    row = Row(
        primitive="conv",
        problem=f"conv --input {name}",
        name=name,
        shape="64>64 @56x56",
        repeats=1,
        algorithm="direct",
        status="passed",
        best=True,
        auto=True,
        error=1e-7,
        seconds=seconds,
        spread=0.01,
        threads=2,
        bytes_moved=moved,
        gbytes_per_second=moved / seconds / 1e9,
        peak_gbytes_per_second=bandwidth,
        roofline=moved / seconds / 1e9 / bandwidth,
        run=RUN,
    )
    if dtype:
        row.compute_dtype, row.operations = dtype, operations
        row.gflops, row.peak_gflops = operations / seconds / 1e9, PEAKS[dtype]
        row.roofline = max(row.roofline, row.gflops / row.peak_gflops)
    if ratio:
        row.peer, row.peer_seconds, row.ratio = "torch", seconds * ratio, ratio
        row.peers = [PeerRow(peer="torch", variant="fused", status="passed", seconds=seconds * ratio)]
    return replace(row, **changes)


def untimed(name="layer", status="passed", reason=None, **changes):
    fields = {"primitive": "conv", "problem": f"conv --input {name}", "algorithm": "direct", "auto": True, "run": RUN}
    return Row(name=name, status=status, reason=reason, **{"repeats": 1, "threads": 2} | fields | changes)


def mixed(count):
    """As from a replayed log: several primitives and types, names that repeat, some failures and some refusals."""
    draw, rows = random.Random(count), []
    for number in range(count):
        name, source = f"net{number % 7}:block{number % 40}", f"calls.log:{number + 1}"
        if number % 97 == 30:
            rows.append(untimed(name, "failed", "the error of 3.1e-02 is over the limit of 2.0e-05", source=source))
            continue
        if number % 23 == 11:
            line = f"MIOpenDriver convfp8 -n 1 -c {number} -H 14 -W 14 -k 64 -y 3 -x 3"
            rows.append(untimed(name, "unsupported", "fp8 is not supported", problem=line, source=source))
            continue
        primitive = draw.choice(["conv", "conv", "conv_backward_data", "conv_backward_weights", "max_pool", "softmax"])
        dtype = draw.choice(["float32", *PEAKS]) if "conv" in primitive else None
        moved = int(10 ** draw.uniform(4, 8))
        operations, bandwidth = int(moved * 10 ** draw.uniform(0, 2.6)), 90.0 if moved < 1e7 else 30.0
        least = max(moved / bandwidth, operations / PEAKS[dtype] if dtype else 0) / 1e9
        row = timed(
            name,
            least / draw.uniform(0.3, 0.95) + 3e-6,
            dtype=dtype,
            work=(operations, moved),
            bandwidth=bandwidth,
            ratio=draw.lognormvariate(0.3, 0.45),
            primitive=primitive,
            problem=f"{primitive} --input 1,{number},14,14",
            repeats=draw.choice([1, 1, 2, 6]),
            source=source,
        )
        rows.append(row)
    return rows


def save(path, rows):
    path.write_text("".join(json.dumps(asdict(row)) + "\n" for row in rows))
    return path
