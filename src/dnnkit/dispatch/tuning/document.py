"""The tuning store's format, which is also that of its exports. docs/tuning.md describes it."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from dnnkit.core.errors import InvalidArgument

FORMAT, VERSION = "dnnkit-tuning", 1

Entry = dict[str, Any]  # as in the file, with any fields that this release does not know


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and value != ""


def _is_flat(value: Any) -> bool:
    return isinstance(value, dict) and not any(isinstance(each, dict | list) for each in value.values())


def _is_duration(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e9


# Each field's test, what passes it, and whether it may be left out.
_FIELDS: dict[str, tuple[Callable[[Any], bool], str, bool]] = {
    "machine": (_is_text, "text", False),
    "primitive": (_is_text, "text", False),
    "problem": (_is_text, "text", False),
    "arrays": (lambda value: _is_flat(value) and all(map(_is_text, value.values())), "an object of texts", False),
    "settings": (_is_flat, "an object of plain values", True),
    "algorithm": (_is_text, "text", False),
    "variant": (_is_text, "text", True),
    "seconds": (_is_duration, "a number of seconds", True),
}


def key_of(entry: Entry) -> tuple[Any, ...]:
    pairs = (frozenset((entry.get(name) or {}).items()) for name in ("arrays", "settings"))
    return entry["machine"], entry["primitive"], entry["problem"], *pairs


@dataclass
class Document:
    entries: dict[tuple[Any, ...], Entry] = field(default_factory=dict)  # by their keys
    rest: dict[str, Any] = field(default_factory=dict)  # any fields beside them, such as a user's note

    def with_entries(self, entries: Iterable[Entry]) -> "Document":
        """Of two with one key, the later stands."""
        return Document(self.entries | {key_of(entry): entry for entry in entries}, self.rest)

    def text(self) -> str:
        """An entry a line, sorted, so that stores can be searched, compared and merged by the usual tools."""
        heading = json.dumps({"format": FORMAT, "version": VERSION, **self.rest}).removesuffix("}")
        lines = ",".join(sorted(f"\n  {json.dumps(_in_order(entry))}" for entry in self.entries.values()))
        return f'{heading}, "entries": [{lines}\n]}}\n'


def _in_order(entry: Entry) -> Entry:
    fields = {name: entry[name] for name in (*_FIELDS, *sorted(entry)) if name in entry}
    return fields | {name: dict(sorted(entry[name].items())) for name in ("arrays", "settings") if entry.get(name)}


def parse(content: bytes, source: str) -> Document:
    """Raises InvalidArgument, which names the source and the cause."""
    try:
        whole = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"{source} is damaged, or is not JSON: {error}") from None
    if not isinstance(whole, dict) or whole.pop("format", None) != FORMAT:
        raise InvalidArgument(f'{source} is not a tuning store: it lacks "format": "{FORMAT}"')
    version, entries = whole.pop("version", None), whole.pop("entries", None)
    if type(version) not in (int, float) or not version >= VERSION:
        raise InvalidArgument(f"{source} is damaged: its version must be the number {VERSION}, got {version!r:.80}")
    if version != VERSION:
        raise InvalidArgument(f"{source} has version {version}, and this dnnkit reads up to {VERSION}; upgrade dnnkit")
    if not isinstance(entries, list):
        raise InvalidArgument(f"{source} is damaged: its entries must be a list, got {entries!r:.80}")
    for number, entry in enumerate(entries, 1):
        _check(entry, f"{source} is damaged: entry {number}")
    return Document(rest=whole).with_entries(entries)


def _check(entry: Any, where: str) -> None:
    if not isinstance(entry, dict):
        raise InvalidArgument(f"{where} must be an object, got {entry!r:.80}")
    for name, (is_valid, wanted, optional) in _FIELDS.items():
        if not is_valid(value := entry.get(name)) and not (optional and value is None):
            raise InvalidArgument(f"{where} must have {wanted} for {name}, got {value!r:.80}")
