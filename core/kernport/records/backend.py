from dataclasses import dataclass
from typing import Literal

API_VERSION = 2


@dataclass(frozen=True, kw_only=True)
class Backend:
    """What a plugin registers."""

    name: str
    api_version: int
    """The plugin API that it was written for, as a literal. Every older version keeps loading."""
    priority: int = 0
    """Higher goes first; equals go by name."""
    extends: str | None = None
    """A backend that this one goes before, on all of that backend's devices."""
    evidence: Literal["run on hardware", "compiled and simulated", "simulated"] | None = None
    torch_package: str | None = None
    """The vendor's package, if torch sees its devices only after importing it. Commands then import it."""
