"""Describing a run: its machine, versions and method."""

import importlib.util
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
        packages = ("numpy", "torch", "triton") if on_gpu else ("numpy", "llvmlite")
        ours |= {package: version for package in packages if (version := version_of(package))}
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


def version_of(package: str) -> str | None:
    """Found without importing it. A build such as onnxruntime-gpu has another name than its package."""
    from importlib import metadata  # which takes longer to import than `--help` can spare

    if importlib.util.find_spec(package) is None:
        return None
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        distributions = metadata.packages_distributions().get(package)
        return metadata.version(distributions[0]) if distributions else "unknown"
