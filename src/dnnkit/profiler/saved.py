"""Reading back the rows that `--json` wrote, in this format or an older one."""

import functools
import io
import json
import re
import sys
import typing
import warnings
from collections.abc import Callable
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, Literal

from dnnkit.core.errors import InvalidArgument
from dnnkit.profiler.peers import INT8_PRODUCTS
from dnnkit.profiler.rows import FORMAT, Row

STANDARD_INPUT = "-"
LARGEST = 1e50
KINDS = {str: "text", bool: "true or false", list: "a list", dict: "an object"}

Reader = Callable[[str, Any], Any]  # takes a field's name and its JSON value, and gives the checked value


def file_label(file: str) -> str:
    return "standard input" if file == STANDARD_INPUT else file


def read_rows(file: str) -> list[Row]:
    """At least one. A last line that was cut short is left out with a warning; any other fault is an error."""
    label, rows = file_label(file), []
    for number, line in enumerate(io.StringIO(_text(file), newline=None), 1):
        if line.isspace():
            continue
        try:
            rows.append(_row(json.loads(line)))
        except json.JSONDecodeError as error:
            if not line.lstrip().startswith("{"):
                raise InvalidArgument(f"{label}:{number}: not a row of --json: {_excerpt(line.strip())}") from None
            if line.endswith("\n") or error.msg == "Extra data":
                cause = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
                raise InvalidArgument(f"{label}:{number}: not one whole JSON object: {cause}") from None
            warnings.warn(f"{label}:{number}: the last line is cut short, and is left out", stacklevel=2)
        except (ValueError, RecursionError) as error:
            raise InvalidArgument(f"{label}:{number}: {error}") from None
    if not rows:
        raise InvalidArgument(f"{label} has no rows; `dnnkit profile` and `dnnkit replay` write them with --json")
    return rows


def _text(file: str) -> str:
    try:
        return (sys.stdin.buffer.read() if file == STANDARD_INPUT else Path(file).read_bytes()).decode("utf-8-sig")
    except OSError as error:
        raise InvalidArgument(f"cannot read {file_label(file)}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidArgument(f"{file_label(file)}:{number}: not UTF-8 text; save the file as UTF-8") from None


def _row(record: Any) -> Row:
    if not isinstance(record, dict):
        raise InvalidArgument(f"a row must be a JSON object, one a line; got {_excerpt(record)}")
    version = _count("format", record.get("format", 0))
    if version > FORMAT:
        raise InvalidArgument(f"the row has format {version}, and this dnnkit reads up to {FORMAT}; upgrade it")
    row: Row = _reader(Row)("", {"name": record.get("primitive"), "repeats": 1} | record)
    if not 1 <= row.repeats <= LARGEST:
        raise InvalidArgument(f"repeats must be from 1 to {LARGEST:g}, got {_excerpt(row.repeats)}")
    if version == 0:
        _fill_in_work(row)
    return row


def _fill_in_work(row: Row) -> None:
    """Rows from before there were versions do not state their work, but their rates imply it."""
    if row.gflops is not None:
        named = re.search(r"--dtype (\w+)", row.problem)
        row.compute_dtype = "int8" if row.primitive in INT8_PRODUCTS else named[1] if named else "float32"
    if row.seconds and row.gflops:
        row.operations = round(row.gflops * row.seconds * 1e9)
    if row.seconds and row.gbytes_per_second:
        row.bytes_moved = round(row.gbytes_per_second * row.seconds * 1e9)


@functools.cache
def _reader(kind: Any) -> Reader:
    """Made from the annotations in `rows.py`, so that a new field is checked without a change here."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if is_dataclass(kind):
        return _record_reader(kind)
    if origin is UnionType:  # with None
        present = _reader(arguments[0])
        return lambda name, value: None if value is None else present(name, value)
    if origin is Literal:
        return functools.partial(_choice, arguments)
    if origin is list:
        item = _reader(arguments[0])
        return lambda name, value: [item(f"{name}[{i}]", each) for i, each in enumerate(_typed(list, name, value))]
    if origin is dict:
        item = _reader(arguments[1])
        return lambda name, value: {key: item(f"{name}.{key}", each) for key, each in _typed(dict, name, value).items()}
    return _measurement if kind is float else _count if kind is int else functools.partial(_typed, kind)


def _record_reader(kind: Any) -> Reader:
    """Unknown fields are passed over: a later release may add some within the same format."""
    readers = {name: _reader(hint) for name, hint in typing.get_type_hints(kind).items()}
    required = [field.name for field in fields(kind) if field.default is field.default_factory is MISSING]

    def read(name: str, value: Any) -> Any:
        record, prefix = _typed(dict, name, value), name and f"{name}."
        if missing := [key for key in required if key not in record]:
            raise InvalidArgument(f"{name or 'the row'} lacks {', '.join(missing)}")
        return kind(**{key: reader(prefix + key, record[key]) for key, reader in readers.items() if key in record})

    return read


def _typed(kind: type, name: str, value: Any) -> Any:
    if type(value) is not kind:
        raise InvalidArgument(f"{name} must be {KINDS[kind]}, got {_excerpt(value)}")
    return value


def _choice(choices: tuple[str, ...], name: str, value: Any) -> str:
    if value not in choices:
        raise InvalidArgument(f"{name} must be one of {', '.join(choices)}; got {_excerpt(value)}")
    return value


def _number(name: str, value: Any) -> float:
    if type(value) not in (int, float) or not 0 <= value <= sys.float_info.max:
        raise InvalidArgument(f"{name} must be a finite number, 0 or more; got {_excerpt(value)}")
    return float(value)


def _measurement(name: str, value: Any) -> float:
    """Within bounds that keep products and ratios finite. A wrong result's error has none, and is only shown."""
    if _number(name, value) and not name.endswith("error") and not 1 / LARGEST <= value <= LARGEST:
        raise InvalidArgument(f"{name} must be 0 or from {1 / LARGEST:g} to {LARGEST:g}, got {_excerpt(value)}")
    return float(value)


def _count(name: str, value: Any) -> int:
    """Tools such as jq and pandas write some integers as 3.0."""
    if not _number(name, value).is_integer():
        raise InvalidArgument(f"{name} must be a whole number, got {_excerpt(value)}")
    return int(value)


def _excerpt(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:57]}..."
