"""From inputs to their distinct jobs, each with the number of times that it was asked for."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dnnkit.core.errors import Error, InvalidArgument
from dnnkit.replay import benchdnn, ck, commands, miopen
from dnnkit.replay.benchdnn.batch import Word, words_of
from dnnkit.replay.ck.rearrangement import parse_example
from dnnkit.replay.commands import COMMENTS, Command
from dnnkit.replay.job import MOST_PROBLEMS, Job, Overrides, Remark, UnknownCommand
from dnnkit.replay.lines import Line

LINES_TO_TELL = 1000  # An input is a log unless a benchdnn word opens one of so many lines, before any command.
SPARE_COMMANDS = 4096  # remembered by their text, beyond a few for each distinct job


@dataclass
class Tally:
    job: Job
    source: str  # where it first stood
    calls: int = 0

    @property
    def repeats(self) -> int:
        return max(self.calls, 1) * self.job.repeats


class Gatherer:
    """`own` reads the words after `dnnkit profile`, and `remark` hears of each bad line as it is met."""

    def __init__(
        self,
        overrides: Overrides,
        driver: str | None,
        own: Callable[[Sequence[str]], Iterable[Job | Remark]],
        remark: Callable[[Remark], None],
    ) -> None:
        self._overrides, self._driver, self._own, self._remark = overrides, driver, own, remark
        self._tallies: dict[Job, Tally] = {}
        self._known: dict[Command, list[Tally | Remark] | UnknownCommand] = {}
        self._warned: set[str] = set()

    @property
    def tallies(self) -> list[Tally]:
        return list(self._tallies.values())

    def read(self, name: str, lines: Iterator[Line], path: Path | None = None) -> None:
        """An input that is refused as a whole adds nothing more."""
        try:
            is_batch, lines = self._tell(lines)
            if is_batch:
                driver = self._driver or (benchdnn.driver_of(path) if path else None)
                jobs = benchdnn.parse(words_of(name, lines), [path.parent] if path else [], driver, self._overrides)
                self._count(map(self._admit, jobs, itertools.repeat(name)), name)
            else:
                self._read_commands(name, lines, path)
        except InvalidArgument as error:
            self._remark(Remark(str(error), source=name))

    def _tell(self, lines: Iterator[Line]) -> tuple[bool, Iterator[Line]]:
        """Whether it is a batch file, and all of its lines."""
        seen, is_batch = [], self._driver is not None
        for line in itertools.islice(lines, LINES_TO_TELL):
            seen.append(line)
            if (text := line[1].strip()) and not text.startswith(COMMENTS):
                opens = benchdnn.opens_a_batch(text.split()[0].removesuffix("\\"))
                if opens or commands.program_in(text):
                    is_batch = opens
                    break
        return is_batch, itertools.chain(seen, lines)

    def _read_commands(self, name: str, lines: Iterator[Line], path: Path | None) -> None:
        others: Counter[str] = Counter()
        first_other, has_commands = 0, False
        plain: dict[str, list[Tally]] = {}  # Most of a log repeats a line that was one call, and needed no remark.
        for number, whole in lines:
            if tallies := plain.get(line := whole):
                for tally in tallies:
                    tally.calls += 1
                continue
            if not (line := line.lstrip()) or line.startswith(COMMENTS):
                continue
            if (found := commands.program_in(line)) is None:
                others[""] += 1
                first_other = first_other or number
                continue
            command, source = commands.command_at(found, lines), f"{name}:{number}"
            if (outcome := self._known.get(command)) is None:
                outcome = self._learn(command, found, source, path)
            if isinstance(outcome, UnknownCommand) and not commands.is_typed(found):
                others[command.arguments.partition(" ")[0][:40] if command.is_logged and len(others) < 40 else ""] += 1
                first_other = first_other or number
                continue
            has_commands = True
            outcome = [Remark(str(outcome))] if isinstance(outcome, UnknownCommand) else outcome
            self._count(outcome, source, calls=not command.is_search)
            tallies = [each for each in outcome if isinstance(each, Tally)]
            is_alone = len(whole) < 1000 and not line.rstrip().endswith("\\") and "\x1b" not in line
            has_room = len(plain) < SPARE_COMMANDS + 2 * len(self._tallies)
            if has_room and is_alone and len(tallies) == len(outcome) and not command.is_search:
                plain[whole] = tallies
        if not has_commands:
            raise InvalidArgument(
                "it holds no command of ckProfiler, MIOpenDriver, benchdnn or dnnkit that is known here"
            )
        if others:
            kinds = "".join(f", {count:,} of them MIOpenDriver {base}" for base, count in others.items() if base)
            self._remark(
                Remark(f"lines passed over: {others.total():,}{kinds}; the first is {first_other}", False, name)
            )

    def _learn(
        self, command: Command, found: re.Match[str], source: str, path: Path | None
    ) -> list[Tally | Remark] | UnknownCommand:
        outcome: list[Tally | Remark] | UnknownCommand
        try:
            outcome = [self._admit(each, source, command.text) for each in self._parse(command, found, source, path)]
        except UnknownCommand as unknown:
            outcome = unknown.with_traceback(None)
        except Error as error:
            outcome = [Remark(str(error))]
        if len(self._tallies) > MOST_PROBLEMS:
            raise InvalidArgument(f"with {source} there are more than {MOST_PROBLEMS:,} distinct problems")
        if len(self._known) >= SPARE_COMMANDS + 4 * len(self._tallies):
            self._known.clear()
        if command.program not in ("benchdnn", "__REPRO:") or not self._has_remarks(outcome):
            self._known[command] = outcome
        return outcome

    @staticmethod
    def _has_remarks(outcome: list[Tally | Remark] | UnknownCommand) -> bool:
        """Those of benchdnn name their own lines, so they would be wrong for another."""
        return isinstance(outcome, list) and any(isinstance(each, Remark) and each.is_error for each in outcome)

    def _parse(self, command: Command, found: re.Match[str], source: str, path: Path | None) -> Iterable[Job | Remark]:
        words, overrides = command.words(), self._overrides
        if command.program == "MIOpenDriver":
            return miopen.parse(words, command.text, overrides, logged=command.is_logged)
        if command.program == "ckProfiler":
            return [ck.parse(words, command.text, overrides)]
        if command.program == "dnnkit":
            return self._own(words[1:])
        if command.program in commands.EXAMPLES:
            if not (words[0].isdecimal() if words else commands.is_typed(found)):
                raise UnknownCommand(f"{command.program} takes numbers, got {command.arguments!r}")
            return [parse_example(command.program, words, overrides)]
        if not words or not (words[0].startswith("-") or benchdnn.opens_a_batch(words[0])):
            raise UnknownCommand(f"benchdnn takes options and descriptors, got {command.arguments!r}")
        named = [word[2:] for word in words if word[2:] in benchdnn.DRIVERS]
        hinted = [benchdnn.driver_of(Path(word.partition("=")[2])) for word in words if word.startswith("--batch=")]
        driver = next(filter(None, [*named[:1], self._driver, *hinted[:1], "conv"]))
        folders = [*([path.parent] if path else []), Path(commands.folder_of(found), "inputs", driver)]
        return benchdnn.parse((Word(word, source) for word in words), folders, driver, overrides)

    def _admit(self, job: Job | Remark, source: str, text: str = "") -> Tally | Remark:
        """A new job is checked here, so that every mistake is known before anything runs."""
        if isinstance(job, Remark):
            return job
        if (tally := self._tallies.get(job)) is None:
            try:
                for layer in job.layers:
                    layer.command_line()
            except Error as error:
                return Remark(f"{job.text}: {error}" if job.text else str(error), source=job.source)
            tally = self._tallies[job] = Tally(job if job.text else replace(job, text=text), job.source or source)
        return tally

    def _count(self, outcome: Iterable[Tally | Remark], source: str, *, calls: bool = True) -> None:
        said = None
        for each in outcome:
            if isinstance(each, Tally):
                each.calls += calls
            elif each != said and each.message not in self._warned:
                self._remark((said := each)._replace(source=each.source or source))
                self._warned.update(() if each.is_error else [each.message])
