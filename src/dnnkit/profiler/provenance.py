"""Describing a run: its machine, versions and method."""

import platform
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

import dnnkit
from dnnkit.core import settings
from dnnkit.profiler.benches import Bench
from dnnkit.profiler.peers import Peer, isa
from dnnkit.profiler.rows import Run

SPEED_SETTINGS = ("search", "workspace_limit", "transforms", "tf32", "flush_subnormals", "max_isa", "debug")


def describe_run(
    title: str,
    algorithms: Sequence[str],
    bench: Bench | None = None,
    peers: Iterable[Peer] = (),
    *,
    timed: bool = False,
) -> Run:
    """Without a bench, the problems are only listed."""
    on_gpu = bench is not None and bench.threads is None
    rivals = {peer.name: peer.version for peer in peers}
    ours = {"dnnkit": dnnkit.__version__, "python": platform.python_version()}
    if bench:
        ours |= _versions(("numpy", "torch", "triton") if on_gpu else ("numpy", "llvmlite"))
    now, usual = settings.current(), settings.Settings()
    return Run(
        title=title,
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        machine=bench.description if bench else None,
        system=f"{platform.system()} {platform.machine()}",
        versions=ours | rivals,
        settings={name: str(value) for name in SPEED_SETTINGS if (value := getattr(now, name)) != getattr(usual, name)},
        algorithms=",".join(algorithms),
        timed=timed,
        notes=isa.notes(rivals) if rivals and not on_gpu else [],
    )


def _versions(packages: Iterable[str]) -> dict[str, str]:
    from importlib import metadata  # which takes longer to import than `--help` can spare

    found = {name: next(iter(metadata.distributions(name=name)), None) for name in packages}
    return {name: distribution.version for name, distribution in found.items() if distribution}
