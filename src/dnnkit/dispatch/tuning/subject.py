"""A checked call, as the search and the store see it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dnnkit.core.forking import cached_property
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch.tuning import key, store
from dnnkit.dispatch.tuning.document import Entry, key_of

if TYPE_CHECKING:
    from dnnkit.dispatch.primitive import Primitive


@dataclass(frozen=True)
class Subject:
    primitive: "Primitive"
    problem: Any
    given: dict[str, ArraySpec | None]  # the caller's arrays
    values: tuple[Any, ...]  # of the primitive's parameters
    settings: Settings

    @cached_property
    def operands(self) -> list[tuple[str, ArraySpec | None]]:
        """What a kernel takes: the arrays, with `out` whether or not the caller gave it, then any further results."""
        return [*(self.given | {"out": self.problem.out}).items(), *getattr(self.problem, "results", {}).items()]

    def entry(self, *, narrowing: bool = True, **choice: Any) -> Entry:
        device = self.problem.out.device
        return {
            "machine": key.machine(device),
            "primitive": self.primitive.function.__name__,
            "problem": key.problem_text(self.problem),
            "arrays": key.array_texts({name: spec for name, spec in self.operands if spec is not None}),
            "settings": key.settings_that_matter(self.settings, device, narrowing=narrowing),
            **choice,
        }

    def stored_choices(self) -> list[tuple[str, str | None]]:
        """The winner under these settings, then the one among all candidates. Either may no longer be offered."""
        entries = store.current().entries
        found = [entries.get(key_of(self.entry(narrowing=each))) for each in (True, False)] if entries else []
        return [(self.primitive.own_name(entry["algorithm"]), entry.get("variant")) for entry in found if entry]
