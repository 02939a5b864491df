"""oneDNN's benchdnn: its command lines and its batch files."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from dnnkit.core.errors import Error, InvalidArgument
from dnnkit.replay.benchdnn import convolution, descriptors, layers, options, output
from dnnkit.replay.benchdnn.batch import Word, expanded
from dnnkit.replay.benchdnn.options import DRIVERS, State
from dnnkit.replay.benchdnn.problem import Problem, Refused
from dnnkit.replay.job import MOST_PROBLEMS, Job, Overrides, Refusal, Remark

_BUILDERS = {
    "conv": convolution.build,
    "deconv": convolution.build,
    "bnorm": layers.batch_norm,
    "pool": layers.pooling,
    "lrn": layers.lrn,
    "softmax": layers.softmax,
}
_ALGORITHM_OPTIONS = {"wino": (("algorithm", "winograd"),)}


class _Descriptor(NamedTuple):
    word: Word
    state: State


def driver_of(path: Path) -> str | None:
    """From a file's folder, or else from a word in its name."""
    words = path.absolute().parent.name, *re.split("[^a-z]", path.name)
    return next((word for word in words if word in DRIVERS), None)


def opens_a_batch(word: str) -> bool:
    return options.is_known(word) or descriptors.is_plausible(word)


def parse(
    words: Iterable[Word], folders: list[Path], driver: str | None, overrides: Overrides
) -> Iterator[Job | Remark]:
    """Everything is counted before the first job is made. `folders` are searched for batch files."""
    state, found, count = State(driver), list[_Descriptor | Remark](), 0
    for word in expanded(words, folders):
        if isinstance(word, Remark):
            found.append(word)
        elif word.text.startswith("-"):
            try:
                state, remark = state.after(word.text)
            except InvalidArgument as error:
                state, remark = state.without_driver_if(word.text), Remark(str(error))
            found += [remark._replace(source=word.source)] if remark else []
        else:
            found.append(_Descriptor(word, state))
            if (count := count + math.prod(map(len, state.lists.values()))) > MOST_PROBLEMS:
                raise InvalidArgument(f"with {word.source} there are more than {MOST_PROBLEMS:,} problems")
    serials = itertools.count()
    for each in found:
        yield from [each] if isinstance(each, Remark) else _jobs(*each, overrides, serials)


def _jobs(word: Word, state: State, overrides: Overrides, serials: Iterator[int]) -> Iterator[Job | Remark]:
    mistakes = set()
    for values in itertools.product(*state.lists.values()):
        chosen = dict(zip(state.lists, values))
        given = (f"--{name}={value}" for name, value in chosen.items() if value)
        text = " ".join([*[f"--{state.driver}"] * bool(state.driver), *given, word.text])
        if state.match and not state.match.search(text):
            continue
        try:
            yield _job(Problem.of(word.text, state.driver, chosen, overrides), state, text, word.source, next(serials))
        except Error as error:
            if str(error) not in mistakes:
                mistakes.add(str(error))
                yield Remark(f"{word.text}: {error}", source=word.source)


def _job(problem: Problem, state: State, text: str, source: str, serial: int) -> Job:
    parts: tuple
    try:
        parts = tuple(_BUILDERS[problem.driver](problem))
    except Refused as refusal:
        parts = (Refusal(problem.name, refusal.primitive, refusal.reason, text),)
    return Job(
        parts,
        output.lines,
        (*state.mode, *_ALGORITHM_OPTIONS.get(problem["alg"], ())),
        closing=output.closing,
        transforms=problem["alg"] != "direct",
        note="; ".join(problem.notes) or None,
        repeats=problem.descriptor.repeats,
        serial=serial,
        text=text,
        source=source,
    )
