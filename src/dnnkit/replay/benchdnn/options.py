"""The options, which hold from where they stand until they are changed."""

import functools
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from dnnkit.core import checks
from dnnkit.core.errors import InvalidArgument
from dnnkit.replay import words
from dnnkit.replay.benchdnn import attributes, tags, types
from dnnkit.replay.job import Remark

Check = Callable[[str], object] | Collection[str]


def _flags(text: str) -> None:
    if not set(text) <= set("GCHRA"):
        raise InvalidArgument(f"the letters are G, C, H, R and A; got {text!r}")


def _types(*counts: int) -> Check:
    return functools.partial(types.parse, counts=counts)


_BATCH_SIZE: dict[str, Check] = {"mb": functools.partial(words.integer, "it")}
_SHARED = _BATCH_SIZE | {"attr-post-ops": attributes.post_ops}
_TWO_WAYS = _SHARED | {"dir": ("FWD_D", "FWD_I", "BWD_D"), "dt": _types(1), "tag": tags.check}
_IN_PLACE = ("true", "false", "1", "0")
_CONVOLUTION = _SHARED | {
    "dir": ("FWD_B", "FWD_D", "FWD_I", "BWD_D", "BWD_W", "BWD_WB"),
    "dt": _types(1, 3),
    "bia-dt": ("undef", *types.NAMES),
    **dict.fromkeys(("stag", "wtag", "dtag"), tags.check),
    "attr-scales": attributes.scales,
    "attr-zero-points": attributes.zero_points,
}
DRIVERS: dict[str, Mapping[str, Check]] = {
    "conv": _CONVOLUTION | {"alg": ("direct", "wino", "auto")},
    "deconv": _CONVOLUTION | {"alg": ("direct", "wino")},
    "bnorm": _TWO_WAYS | {"dir": ("FWD_D", "FWD_I", "BWD_D", "BWD_DW"), "inplace": _IN_PLACE, "flags": _flags},
    "pool": _TWO_WAYS | {"dt": _types(1, 2), "alg": ("max", "avg_np", "avg_p")},
    "lrn": _TWO_WAYS | {"alg": ("across", "within")},
    "softmax": {
        **_TWO_WAYS,
        **dict.fromkeys(("sdt", "ddt"), _types(1)),
        **dict.fromkeys(("stag", "dtag"), tags.check),
        "axis": functools.partial(words.integer, "it"),
        "inplace": _IN_PLACE,
        "alg": ("softmax", "logsoftmax"),
        "attr-scales": attributes.scales,
    },
}

# These steer benchdnn's own machinery, and leave the problem as it is.
_WITHOUT_EFFECT = (
    *("max-ms-per-prb", "fix-times-per-prb", "repeats-per-prb", "engine", "verbose", "perf-template", "mode-modifier"),
    *("skip-impl", "impl", "global-skip-impl", "global-impl", "check-ref-impl", "fast-ref", "fast-ref-gpu", "start"),
    *("allow-enum-tags-only", "canonical", "cold-cache", "cpu-isa-hints", "ctx-init", "ctx-exe", "mem-check"),
    *("summary", "memory-kind", "stream-kind", "execution-mode", "num-streams", "debug-check-ws"),
    *("attr-scratchpad", "attr-fpmath", "attr-deterministic", "attr-acc-mode"),
)
_KNOWN = {"batch", "reset", "match", "mode", "cfg", *DRIVERS, *_WITHOUT_EFFECT}.union(*DRIVERS.values())
_OTHER_DRIVERS = (
    *("binary", "brgemm", "concat", "eltwise", "gnorm", "graph", "ip", "lnorm", "matmul", "prelu", "reduction"),
    *("reorder", "resampling", "rnn", "shuffle", "sum", "zeropad"),
)
_OLD_ALGORITHMS = {
    "pooling_max": "max",
    "pooling_avg_exclude_padding": "avg_np",
    "pooling_avg_include_padding": "avg_p",
}


def is_known(word: str) -> bool:
    return word.startswith("--") and word[2:].partition("=")[0] in _KNOWN


@dataclass(frozen=True)
class State:
    driver: str | None
    lists: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # an empty item stands for the default
    match: re.Pattern[str] | None = None
    mode: tuple[tuple[str, Any], ...] = ()  # as options of `dnnkit profile`

    def after(self, word: str) -> tuple[Self, Remark | None]:
        name, equals, value = word.removeprefix("--").partition("=")
        if name in _WITHOUT_EFFECT or re.fullmatch(r"-v\d+", word):
            return self, Remark(f"{word.partition('=')[0]} has no effect here", is_error=False)
        if not equals and (name == "reset" or name in DRIVERS):
            return replace(self, driver=self.driver if name == "reset" else name, lists={}, match=None), None
        if name in _OTHER_DRIVERS:
            raise InvalidArgument(f"the driver must be one of {', '.join(DRIVERS)}; got {word}")
        if not equals or name not in _KNOWN:
            raise InvalidArgument(f"{word} needs a value after =" if name in _KNOWN else f"there is no option {word!r}")
        if name == "match":
            return replace(self, match=words.pattern("--match", value)), None
        if name == "mode":
            return replace(self, mode=_mode(value)), None
        if self.driver is None:  # which each descriptor will report
            return self, None
        name, items = self._items(name, value.split(","))
        others = {other: each for other, each in self.lists.items() if other != name}
        return replace(self, lists={**self.lists, name: items} if value else others), None

    def without_driver_if(self, word: str) -> Self:
        """Another driver's descriptors must not pass for this one's."""
        return replace(self, driver=None, lists={}) if word.removeprefix("--") in _OTHER_DRIVERS else self

    def _items(self, name: str, items: list[str]) -> tuple[str, tuple[str, ...]]:
        if name == "cfg":
            name, items = "dt", [types.from_configuration(item) for item in items]
        if name == "alg":
            items = [_OLD_ALGORITHMS.get(item, item.lower()) for item in items]
        if (check := DRIVERS[str(self.driver)].get(name)) is None:
            raise InvalidArgument(f"{self.driver} has no option --{name}")
        try:
            for item in filter(None, items):
                check(item) if callable(check) else checks.one_of("it", item, check)
        except InvalidArgument as error:
            raise InvalidArgument(f"--{name}: {error}") from None
        return name, tuple(items)


def _mode(text: str) -> tuple[tuple[str, Any], ...]:
    letters = set(text.upper())
    if not letters <= set("CPFLIRBO"):
        raise InvalidArgument(f"--mode takes the letters C, P and L; got {text!r}")
    return ("list_only", "L" in letters), ("no_time", bool(letters) and not letters & set("PF"))
