"""What `patch` did to a model."""

from dataclasses import dataclass, field
from itertools import groupby

from ..tables import table


@dataclass(frozen=True)
class Entry:
    name: str  # as in model.named_modules()
    module_class: str
    variant: str | None  # None if the module was left alone
    notes: str  # For a module that was left alone, this is the reason.


@dataclass
class Report:
    """The report that `patch` returns, which prints as a table.

    Modules that neither are norms nor are named like one are only counted.
    """

    entries: list[Entry] = field(default_factory=list)
    other_modules: int = 0

    @property
    def replaced(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.variant]

    @property
    def skipped(self) -> list[Entry]:
        return [entry for entry in self.entries if not entry.variant]

    def __repr__(self) -> str:
        def kind(entry: Entry) -> tuple[bool, str, str, str]:
            return not entry.variant, entry.module_class, entry.variant or "skipped", entry.notes

        groups = [(key, list(entries)) for key, entries in groupby(sorted(self.entries, key=kind), kind)]
        rows = [[len(entries), entries[0].name or "(the model)", *key[1:]] for key, entries in groups]
        counts = f"{len(self.replaced)} replaced, {len(self.skipped)} skipped, {self.other_modules} other modules"
        return table(["Count", "First module", "Class", "Variant", "Notes"], rows) + "\n" + counts
