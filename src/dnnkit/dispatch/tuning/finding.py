"""What a search reports."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Finding:
    """An algorithm, by its fastest variant. It has either `seconds` or `why_not`."""

    algorithm: str
    seconds: float | None = None  # of the fastest warm call; on a GPU, of device time
    workspace_bytes: int | None = None
    why_not: str | None = None
    variant: str | None = None
    estimate: float | None = field(default=None, repr=False)  # the cost model's seconds
    modelled: bool = field(default=False, repr=False)  # whether it is the cost model's choice
    wrong: bool = field(default=False, repr=False)
    variants: tuple["Finding", ...] = field(default=(), repr=False)  # every one that was offered, in the same order
