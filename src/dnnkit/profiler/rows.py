"""Results. The fields are those of the JSON and CSV output."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

FORMAT = 1  # A new field with a default leaves it alone; a change to what a field means raises it.

Status = Literal["passed", "failed", "unsupported", "listed"]
WHOLE_MODEL = "model"  # in place of a primitive, in the row that times all of a model's layers together
PHASES = ("im2col", "packing", "kernel", "postprocessing")


@dataclass(frozen=True, kw_only=True)
class Run:
    """Where, when and how rows were made. Every row holds it, so that any part of a saved file stands alone."""

    title: str = ""
    date: str = ""  # the start, in ISO 8601
    machine: str | None = None  # the device; None when problems were only listed
    system: str = ""
    versions: dict[str, str] = field(default_factory=dict)  # ours and the peers'
    settings: dict[str, str] = field(default_factory=dict)  # those that bear on speed and are not at their defaults
    algorithms: str = "auto"  # as they were asked for
    timed: bool = True
    notes: list[str] = field(default_factory=list)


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
    shape: str | None = None  # its sizes in a few characters
    compute_dtype: str | None = None  # the type whose peak rate bounds it; None if only memory does
    operations: int | None = None  # by the plain method; None if only memory bounds it
    bytes_moved: int | None = None
    source: str | None = None  # the "file:line" that it was replayed from
    original: str | None = None  # the other tool's text
    note: str | None = None  # how the call differs from what that text asks for
    fastest_seconds: float | None = None  # of the timed calls
    plan_seconds: float | None = None  # to choose the kernel, and to compile or load it
    run: Run | None = None
    format: int = FORMAT

    @property
    def unit(self) -> str | None:
        """That of `gflops`."""
        return None if self.compute_dtype is None else "GOP/s" if "int" in self.compute_dtype else "GFLOP/s"

    def compare_with_peers(self) -> None:
        """Fill in the fastest peer and the ratios, once every side has its time."""
        if self.seconds and (rivals := [(each.seconds, each.peer) for each in self.peers if each.seconds]):
            self.peer_seconds, self.peer = min(rivals)
            self.ratio = self.peer_seconds / self.seconds
            if fbgemm_seconds := peer_seconds(self, "fbgemm"):
                self.fbgemm_ratio = fbgemm_seconds / self.seconds


def by_layer(rows: Iterable[Row]) -> list[list[Row]]:
    """A layer's rows follow each other, one for each algorithm. Neither its name nor its problem need be unique."""
    layers: list[list[Row]] = []
    for row in rows:
        if layers and all(_are_rivals(row, other) for other in layers[-1]):
            layers[-1].append(row)
        else:
            layers.append([row])
    return layers


def _are_rivals(a: Row, b: Row) -> bool:
    return a.algorithm != b.algorithm and (a.problem, a.name, a.source, a.run) == (b.problem, b.name, b.source, b.run)


def peer_seconds(row: Row, peer: str) -> float | None:
    """The time of that peer's fastest configuration on the row's layer."""
    return min((each.seconds for each in row.peers if each.peer == peer and each.seconds), default=None)
