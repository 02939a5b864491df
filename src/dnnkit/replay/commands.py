"""Finding commands among a log's or a script's lines, and splitting them into words. No shell is involved."""

import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from dnnkit.core.errors import InvalidArgument
from dnnkit.replay.lines import Line

EXAMPLES = ("image_to_column", "column_to_image")
_NAMES = ("MIOpenDriver", "ckProfiler", "benchdnn", "__REPRO:", "dnnkit", *EXAMPLES)

# A folder may have a program's name too, as may a prompt. But no argument follows either.
PROGRAM = re.compile(
    rf"({'|'.join(_NAMES)})(?:(?<!dnnkit)|(?=\s+profile\b))"
    r"(?:_f32)?(?:\.exe)?[\"']?(?:\s+(?=[\w\\\"'-])|\s*$)"
)
COMMENTS = ("#", "//")

_PROMPT_AND_PATH = re.compile(r"(.*[$#>%]\s+|[$>])?(\w+=\S*\s+)*[\"']?(\S*[/\\])?(example_)?")
_LOG_PREFIX = re.compile(r"Command \[|miopen[A-Z]\w*(\(.*\))?: ")
_PROBLEM = re.compile(r"[a-z_2]+ --(input|direction|cell) ")
_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
_REDIRECTION = re.compile(r"\||[12&]?>")


class Command(NamedTuple):
    program: str
    arguments: str
    is_logged: bool  # by MIOpen
    is_search: bool  # MIOpen logs a Find too, which is no call

    @property
    def text(self) -> str:
        return f"{self.program} {self.arguments}".strip()

    def words(self) -> list[str]:
        """Up to any comment or redirection."""
        text = re.split(r"\s#", self.arguments, maxsplit=1)[0].rstrip(";& ")
        try:
            words = shlex.split(text) if re.search(r"[\"'\\]", text) else text.split()
        except ValueError as error:
            raise InvalidArgument(f"its quotes or backslashes do not pair up: {str(error).lower()}") from None
        if "|" in text or ">" in text:
            return words[: next((place for place, word in enumerate(words) if _REDIRECTION.match(word)), None)]
        return words


def program_in(line: str) -> re.Match[str] | None:
    """The `problem` of one of our results counts as a command too."""
    if "\x1b" in line:
        line = _COLOUR.sub("", line)
    for name in _NAMES:  # Looking for each is several times as quick as the pattern's own search.
        if name in line and (found := PROGRAM.search(line, line.index(name))):
            return found
    return PROGRAM.match(f"dnnkit profile {line}") if "--input " in line and _PROBLEM.match(line) else None


def command_at(found: re.Match[str], following: Iterator[Line]) -> Command:
    """That of a line in which a program was found. It takes any lines that continue it."""
    prefix, last, earlier = found.string[: found.start()], found.string[found.end() :].rstrip(), []
    while last.endswith("\\"):
        earlier.append(last[:-1])
        last = next(following, (0, ""))[1].rstrip()
    is_logged = "Command [" in prefix or ("miopen" in prefix and bool(_LOG_PREFIX.search(prefix)))
    arguments = " ".join("".join([*earlier, last]).split()) if earlier else last
    return Command(found[1], arguments, is_logged, is_logged and "Find" in prefix)


def is_typed(found: re.Match[str]) -> bool:
    """Whether only a prompt, variables and a path stand before the program."""
    return found.start() < 1000 and bool(_PROMPT_AND_PATH.fullmatch(found.string[: found.start()].lstrip()))


def folder_of(found: re.Match[str]) -> str:
    """The program's, as it was typed."""
    return re.split(r"[\s\"']", found.string[: found.start()])[-1]
