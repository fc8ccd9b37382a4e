"""What `patch` did."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from kernport.integrations.transformers.families import Part


@dataclass(frozen=True, kw_only=True)
class PatchEntry:
    module: str
    """Its name in `named_modules()`."""
    class_name: str
    part: Part
    op: str | None = None
    """What it now runs, if it was replaced."""
    reason: str = ""
    """Why it was not replaced, or got a slower replacement."""


@dataclass(frozen=True, kw_only=True)
class PatchReport:
    """Print it for a summary."""

    model: str
    family: str | None
    """None for an unknown model."""
    replaced: tuple[PatchEntry, ...]
    left: tuple[PatchEntry, ...]

    def __str__(self) -> str:
        family = (
            f"{self.family} family" if self.family else "unknown model, so only torch.nn's norms are safe"
        )
        lines = [f"{self.model}: {family}", *_lines("replaced", self.replaced), *_lines("left", self.left)]
        return "\n".join(lines if self.replaced else [*lines, "  nothing was replaced"])


def _lines(outcome: str, entries: Sequence[PatchEntry]) -> list[str]:
    kinds = Counter((entry.part, entry.class_name, entry.op, entry.reason) for entry in entries)
    return [
        f"  {outcome:8} {part:5} {count:3} x {name}"
        + (f" -> {op}" if op else "")
        + (reason and f": {reason}")
        for (part, name, op, reason), count in kinds.items()
    ]
