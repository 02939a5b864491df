"""Settings: defaults from the environment, changed for a thread or task by `config`."""

import functools
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields
from typing import Any

from dnnkit.core import checks

MOST_THREADS = 1024
ISA_NAMES = (
    "portable",
    "avx2",
    "avx_vnni",
    "avx512",
    "avx512_vnni",
    "avx512_bf16",
    "amx",
    "neon",
    "neon_dot",
    "neon_bf16",
)

_SWITCHES = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


@dataclass(frozen=True, slots=True, eq=False)
class Settings:
    """Equal settings are one object, so a plan's key hashes them by identity."""

    threads: int | None = None  # None: every core that the process may use
    search: bool = False
    workspace_limit: int | None = None
    transforms: bool = True
    tf32: bool = False
    flush_subnormals: bool = False
    max_isa: str | None = None
    debug: bool = False
    log: str | None = None


_NAMES = tuple(field.name for field in fields(Settings))
_interned = functools.lru_cache(maxsize=256)(Settings)

# None stands for the environment's settings.
chosen: ContextVar[Settings | None] = ContextVar("dnnkit.settings", default=None)


def current() -> Settings:
    return chosen.get() or _from_environment()


def config(**changes: Any) -> AbstractContextManager[Settings]:
    """Change settings for the current thread or task, until the `with` block ends.

    threads: how many CPU threads a call may use. None takes every core that the process may use.
    search: whether "auto" runs `dk.find` on a call that has no stored winner.
    workspace_limit: the most bytes that a call may use beside its arguments. None sets no limit.
    transforms: whether "auto" may pick Winograd and FFT, whose error is small against the whole result but not
        element by element, and which spread a NaN or an infinity over a tile.
    tf32: whether a GPU may round float32 factors to 10 bits of mantissa.
    flush_subnormals: whether CPU kernels treat subnormal numbers as zero, which keeps them at full speed.
    max_isa: the best instruction set that CPU kernels may use.
    debug: whether to synchronise around each GPU call, so that a DeviceError names the call at fault.
    log: "commands" prints each distinct call as a `dnnkit profile` line.
    """
    checked = {name: _checked(checks.one_of("a setting", name, _NAMES), name, changes[name]) for name in changes}
    return _changed(checked)


@contextmanager
def _changed(checked: dict[str, Any]) -> Iterator[Settings]:
    before = current()
    with use(_interned(*(checked.get(name, getattr(before, name)) for name in _NAMES))) as settings:
        yield settings


@contextmanager
def use(settings: Settings) -> Iterator[Settings]:
    before = chosen.get()
    try:
        chosen.set(settings)  # Ctrl-C may come before a token could be kept.
        yield settings
    finally:
        chosen.set(before)


def _checked(name: str, label: str, value: Any) -> Any:
    if name in ("threads", "workspace_limit", "max_isa", "log"):
        if value is None:
            return None
        if name == "threads":
            return checks.integer(label, value, 1, MOST_THREADS)
        if name == "workspace_limit":
            return checks.integer(label, value, 0, 2**63)
        return checks.one_of(label, value, ISA_NAMES if name == "max_isa" else ("commands",))
    return checks.flag(label, value)


@functools.cache
def _from_environment() -> Settings:
    values = []
    for field in fields(Settings):
        variable = f"DNNKIT_{field.name.upper()}"
        text = os.environ.get(variable, "").strip().lower()
        value: Any = text
        if isinstance(field.default, bool):
            value = _SWITCHES.get(text, text)
        elif text.removeprefix("-").isdecimal():
            value = int(text)
        values.append(_checked(field.name, variable, value) if text else field.default)
    return _interned(*values)
