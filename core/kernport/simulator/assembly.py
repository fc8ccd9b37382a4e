"""The NumPy models that stand for inline assembly."""

from collections.abc import Callable
from typing import Any

MODELS: dict[str, Callable[..., Any]] = {}
"""By the assembly's text."""
