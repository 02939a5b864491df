"""What a search reports."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Finding:
    """An algorithm, by its fastest variant. It has either `seconds` or `why_not`.

    algorithm, variant: their names.
    seconds: the fastest warm call; on a GPU, its time on the device.
    workspace_bytes: what it uses beside its arguments.
    why_not: why it has no time.
    estimate: the cost model's seconds.
    modelled: whether it is the cost model's choice.
    wrong: whether it failed its check against the reference.
    variants: a Finding for each one that was offered, fastest first.
    """

    algorithm: str
    seconds: float | None = None
    workspace_bytes: int | None = None
    why_not: str | None = None
    variant: str | None = None
    estimate: float | None = field(default=None, repr=False)
    modelled: bool = field(default=False, repr=False)
    wrong: bool = field(default=False, repr=False)
    variants: tuple["Finding", ...] = field(default=(), repr=False)
