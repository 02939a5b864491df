"""Splitting batch files into words, and following `--batch` through them."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from dnnkit.core.errors import InvalidArgument
from dnnkit.replay.job import MOST_PROBLEMS, Remark
from dnnkit.replay.lines import Line, lines_of_file

MOST_NESTING = 32
MOST_WORDS = 4 * MOST_PROBLEMS
_BATCH = "--batch="


class Word(NamedTuple):
    text: str
    source: str


@dataclass
class _Batch:
    """A file is read once, however often it is named. So its size is known before anything is expanded."""

    entries: list["Word | Remark | _Batch"] = field(default_factory=list)
    words: int = 0
    descriptors: int = 0
    nesting: int = 0  # of the files under it

    def walk(self) -> Iterator[Word | Remark]:
        for entry in self.entries:
            yield from entry.walk() if isinstance(entry, _Batch) else [entry]


def words_of(name: str, lines: Iterable[Line]) -> Iterator[Word]:
    """A word that ends in a backslash is joined to the next one, and a lone backslash joins its neighbours."""
    pending, joins = None, False
    for number, line in lines:
        for text in line.split():
            if text.startswith("#"):
                break
            if pending and (joins or text == "\\"):
                pending = pending._replace(text=pending.text + text.removesuffix("\\"))
            else:
                yield from [pending] if pending and pending.text else ()
                pending = Word(text.removesuffix("\\"), f"{name}:{number}")
            joins = text.endswith("\\")
    yield from [pending] if pending and pending.text else ()


def expanded(words: Iterable[Word], folders: list[Path]) -> Iterator[Word | Remark]:
    return _Reader(folders).read(words, ()).walk()


class _Reader:
    def __init__(self, folders: list[Path]) -> None:
        self._folders = dict.fromkeys([Path(), *folders])  # Those of the files met so far follow, the oldest first.
        self._files: dict[Path, _Batch] = {}

    def read(self, words: Iterable[Word], within: tuple[Path, ...]) -> _Batch:
        batch = _Batch()
        for word in words:
            entry = self._included(word, within) if word.text.startswith(_BATCH) else word
            batch.entries.append(entry)
            batch.words += 1
            if isinstance(entry, _Batch):
                batch.words, batch.descriptors = batch.words + entry.words, batch.descriptors + entry.descriptors
                batch.nesting = max(batch.nesting, entry.nesting + 1)
            else:
                batch.descriptors += not word.text.startswith("-")
            if batch.descriptors > MOST_PROBLEMS:
                raise InvalidArgument(f"with {word.source} there are more than {MOST_PROBLEMS:,} problems")
            if batch.words > MOST_WORDS:
                raise InvalidArgument(f"with {word.source} the batch files hold more than {MOST_WORDS:,} words")
        return batch

    def _included(self, word: Word, within: tuple[Path, ...]) -> _Batch | Remark:
        name = word.text.removeprefix(_BATCH)
        path = next((folder / name for folder in self._folders if os.path.isfile(folder / name)), None)
        if path is None:
            return Remark(f"no batch file {name!r} in {', '.join(map(str, self._folders))}", source=word.source)
        if (real := path.resolve()) in within:
            cycle = " > ".join(each.name for each in (*within[within.index(real) :], real))
            raise InvalidArgument(f"at {word.source}, --batch makes a cycle: {cycle}")
        if len(within) + (self._files[real].nesting if real in self._files else 0) >= MOST_NESTING:
            raise InvalidArgument(f"at {word.source}, --batch files nest more than {MOST_NESTING} deep")
        if real not in self._files:
            self._folders[path.parent] = None
            self._files[real] = self.read(words_of(str(path), lines_of_file(path)), (*within, real))
        return self._files[real]
