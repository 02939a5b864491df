"""What a local response normalization or its gradient computes, without its data."""

from dataclasses import dataclass
from typing import Any, Self

from dnnkit.core import checks, operands
from dnnkit.core.command_lines import array_line, changed
from dnnkit.core.epilogue import Epilogue
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.operands import Given
from dnnkit.core.spec import ArraySpec

LEAST_K, LARGEST = 1e-30, 1e30  # which keep the base and the exponent within float32


@dataclass(frozen=True, kw_only=True)
class LrnProblem:
    """y = x * base ** -beta, where base = k + scale * (the sum of x ** 2 over a window, whose cells outside are 0).

    A kernel's arrays are x and out, or going backward dy, x and out. `out` is apart from the others.
    """

    dy: Given
    x: ArraySpec
    out: ArraySpec
    size: int
    alpha: float
    beta: float
    k: float
    region: str
    extra: str
    epilogue: Epilogue

    @classmethod
    def parse(cls, *, x: Given, out: Given = None, **options: Any) -> Self:
        return cls._fitted(None, operands.operand("x", x), out, **options)

    @classmethod
    def parse_backward(cls, *, dy: Given, x: Given, out: Given = None, **options: Any) -> Self:
        dy = operands.operand("dy", dy)
        return cls._fitted(dy, operands.companion("x", x, "dy", dy), out, **options)

    @classmethod
    def _fitted(cls, dy: Given, x: ArraySpec, out: Given, **options: Any) -> Self:
        if not 2 <= len(x.shape) <= 5:
            raise InvalidArgument(f"x must have dimensions N, C and 0 to 3 spatial ones, got shape {x.shape}")
        return cls(
            dy=dy,
            x=x,
            out=operands.result(out, dy or x),
            size=checks.integer("size", options["size"], 1),
            alpha=checks.between("alpha", options["alpha"], 0, LARGEST),
            beta=checks.between("beta", options["beta"], -LARGEST, LARGEST),
            k=checks.between("k", options["k"], LEAST_K, LARGEST),
            region=checks.one_of("region", options["region"], ("across", "within")),
            extra=checks.one_of("extra", options["extra"], ("before", "after")),
            epilogue=Epilogue.parse(None, options["blend"], x.dtype, has_out=out is not None),
        )

    @property
    def axes(self) -> tuple[int, ...]:
        """Those that the window spans."""
        return (1,) if self.region == "across" else tuple(range(2, len(self.x.shape)))

    def reach(self, axis: int) -> tuple[int, int]:
        """The cells of a window before its own and after it, without those that are outside for every window."""
        longer, shorter = (min(each, max(self.x.shape[axis] - 1, 0)) for each in (self.size // 2, (self.size - 1) // 2))
        return (longer, shorter) if self.extra == "before" else (shorter, longer)

    @property
    def scale(self) -> float:
        return float(self.alpha / self.size ** len(self.axes))

    @property
    def arrays(self) -> tuple[ArraySpec, ...]:
        return (self.x, self.out) if self.dy is None else (self.dy, self.x, self.out)

    @property
    def operations(self) -> int:
        return self.x.size * (len(self.arrays) - 1) * (4 + sum(sum(self.reach(axis)) for axis in self.axes))

    @property
    def bytes_moved(self) -> int:
        return self.x.nbytes * (len(self.arrays) + bool(self.epilogue.beta))

    def command_line(self) -> str:
        defaults = {"size": None, "alpha": 1e-4, "beta": 0.75, "k": 1, "region": "across", "extra": "before"}
        words = changed((name, getattr(self, name), default) for name, default in defaults.items())
        return array_line("lrn_backward" if self.dy else "lrn", self.x, words, self.epilogue)
