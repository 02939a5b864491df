"""A job's arrays for people to look at: as files, or printed."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dnnkit.core.arrays import describe, to_numpy
from dnnkit.core.errors import InvalidArgument
from dnnkit.profiler.benches import Bench
from dnnkit.profiler.trial import Trial
from dnnkit.profiler.workload import Layer
from dnnkit.replay.job import Dump


def dump(layer: Layer, bench: Bench, fastest: str, dumps: Sequence[Dump], folder: Path) -> None:
    """Raw, in memory order. A file takes the place of any link of its name, and so stays in the folder."""
    found = {name: _arrays(layer, bench, name or fastest) for name in {each.algorithm for each in dumps}}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            for stem, array, algorithm in dumps:
                found[algorithm][array].tofile(draft := Path(scratch, stem))
                os.replace(draft, folder / f"dump_{stem}.bin")
    except OSError as error:
        raise InvalidArgument(f"the dumps cannot be written to {folder}: {error.strerror}") from None


def printed(layer: Layer, bench: Bench, fastest: str) -> Iterator[str]:
    arrays = _arrays(layer, bench, fastest) | {"reference": _arrays(layer, bench, "reference")["out"]}
    for name, array in arrays.items():
        yield f"{name}: {','.join(map('{:g}'.format, array.astype(np.float64).tolist()))}"


def _arrays(layer: Layer, bench: Bench, algorithm: str) -> dict[str, np.ndarray]:
    """The inputs and the results, flat. Every trial of a layer draws the same values."""
    workload, trial = layer.workload, Trial(layer.workload, bench, layer.arrangement)
    arguments = workload.arguments(trial.arrays)
    returned = workload.primitive.function(**arguments, **workload.options, **workload.parameters, algorithm=algorithm)
    arrays: dict[str, Any] = {**trial.arrays, **workload.other_results(arguments, returned)}
    return {name: to_numpy(each).transpose(describe(name, each).order).ravel() for name, each in arrays.items()}
