"""Results. The fields are those of the JSON and CSV output."""

from dataclasses import dataclass, field
from typing import Literal

Status = Literal["passed", "failed", "unsupported", "listed"]
PHASES = ("im2col", "packing", "kernel", "postprocessing")


@dataclass(kw_only=True)
class Outcome:
    """How one implementation fared. Only one that passed is timed."""

    status: Status
    variant: str | None = None
    reason: str | None = None
    error: float | None = None  # relative L2, against the reference
    seconds: float | None = None  # the median; on a GPU, of device time
    spread: float | None = None
    launch_seconds: float | None = None


@dataclass(kw_only=True)
class PeerRow(Outcome):
    """One configuration of a peer."""

    peer: str


@dataclass(kw_only=True)
class Row(Outcome):
    """One of dnnkit's algorithms on one layer."""

    primitive: str
    problem: str  # the arguments of `dnnkit profile` that reproduce it
    name: str
    repeats: int
    algorithm: str
    auto: bool = False  # whether algorithm="auto" picks it
    best: bool = False  # whether it was the layer's fastest
    workspace_bytes: int | None = None
    threads: int | None = None
    max_isa: str | None = None
    cold: bool = False
    m: int | None = None  # a convolution's sizes as a matrix product
    n: int | None = None
    k: int | None = None
    breakdown: dict[str, float] | None = None  # the seconds of each of PHASES
    gflops: float | None = None
    gbytes_per_second: float | None = None
    roofline: float | None = None  # the share of it
    peak_gflops: float | None = None
    peak_gbytes_per_second: float | None = None
    peer: str | None = None  # the fastest
    peer_seconds: float | None = None
    ratio: float | None = None  # peer_seconds / seconds
    fbgemm_ratio: float | None = None  # likewise, whether or not FBGEMM is the fastest
    peers: list[PeerRow] = field(default_factory=list)


def peer_seconds(row: Row, peer: str) -> float | None:
    """The time of that peer's fastest configuration on the row's layer."""
    return min((each.seconds for each in row.peers if each.peer == peer and each.seconds), default=None)
