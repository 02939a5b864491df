"""One descriptor under one choice from each option's list."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Self

from dnnkit.core.dtypes import DType
from dnnkit.core.errors import InvalidArgument, Unsupported
from dnnkit.replay import building
from dnnkit.replay.benchdnn import descriptors, tags, types
from dnnkit.replay.benchdnn.descriptors import Descriptor
from dnnkit.replay.job import FP8, Overrides


@dataclass
class Refused(Exception):
    primitive: str
    reason: str


@contextmanager
def making(primitive: str) -> Iterator[None]:
    """Within it, what is unsupported is known to be this primitive."""
    try:
        yield
    except Unsupported as refusal:
        raise Refused(primitive, str(refusal)) from None


@dataclass(frozen=True)
class Problem:
    driver: str
    name: str
    descriptor: Descriptor
    options: Mapping[str, str]
    overrides: Overrides
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, text: str, driver: str | None, options: Mapping[str, str], overrides: Overrides) -> Self:
        if driver is None:
            raise InvalidArgument("its benchdnn driver is not known; name one with --driver")
        descriptor = descriptors.parse(driver, text)
        return cls(driver, descriptor.name or text, descriptor, options, overrides)

    def __getitem__(self, option: str) -> str:
        """Empty at its default."""
        return self.options.get(option, "")

    @property
    def shape(self) -> tuple[int, ...]:
        batch, *others = self.descriptor.shape
        return self.overrides.batched((int(self["mb"] or 0) or batch, *others))

    @property
    def is_backward(self) -> bool:
        return self["dir"].startswith("BWD")

    @property
    def in_place(self) -> bool:
        return self["inplace"] in ("true", "1")

    def dtypes(self, text: str, count: int = 1) -> list[DType]:
        found = types.parse(text or "f32", (1, count))
        if None in found:
            raise Unsupported(FP8)
        return list(filter(None, found))

    def layout(self, tag: str, default: str = "contiguous", preferred: str = "channels_last") -> str:
        """`preferred` is what `any` gives."""
        if tag in ("", "any"):
            return preferred if tag else default
        return building.layout_of(tags.order(tag, len(self.shape)))
