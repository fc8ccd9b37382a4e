"""What `patch` did."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class PatchEntry:
    module: str
    """Its name in `named_modules()`."""
    class_name: str
    part: str
    """One of `patch`'s switches, a rule's own, or for what has no rule "experts", "attention" or "other"."""
    op: str | None = None
    """What it now runs, if it was replaced."""
    reason: str = ""
    """Why it was not replaced, or got a slower replacement."""


@dataclass(frozen=True, kw_only=True)
class PatchReport:
    """Print it for a summary."""

    model: str
    family: str | None
    """The name of a transformers model's architecture, and None for any other module."""
    replaced: tuple[PatchEntry, ...]
    left: tuple[PatchEntry, ...]

    def __str__(self) -> str:
        title = f"{self.model}: {self.family} family" if self.family else self.model
        width = max([len("norms"), *(len(entry.part) for entry in (*self.replaced, *self.left))])
        lines = [title, *_lines("replaced", self.replaced, width), *_lines("left", self.left, width)]
        return "\n".join(lines if self.replaced else [*lines, "  nothing was replaced"])


def _lines(outcome: str, entries: Sequence[PatchEntry], width: int) -> list[str]:
    kinds = Counter((entry.part, entry.class_name, entry.op, entry.reason) for entry in entries)
    return [
        f"  {outcome:8} {part:{width}} {count:3} x {name}"
        + (f" -> {op}" if op else "")
        + (reason and f": {reason}")
        for (part, name, op, reason), count in kinds.items()
    ]
