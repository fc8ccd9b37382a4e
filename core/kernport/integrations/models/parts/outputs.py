"""A model output whose `logits` are None but keep their position.

transformers' outputs drop each None, so `outputs[1]` would be the cache. A subclass survives wrappers that
rebuild an output from its items, as DDP and accelerate do.
"""

from functools import cache
from typing import Any


@cache
def without_logits(base: Any) -> Any:
    post_init = base.__post_init__  # torch 2.11 cannot trace this lookup on a dict's subclass

    def keep_logits_position(self: Any) -> None:
        post_init(self)
        if "loss" in self and self.logits is None:
            later = [(name, value) for name, value in self.items() if name not in ("loss", "logits")]
            self["logits"] = None
            for name, _ in later:
                self.move_to_end(name)

    def reduce(self: Any) -> Any:
        return _rebuild, (base, dict(self))

    members = {"__module__": __name__, "__post_init__": keep_logits_position, "__reduce__": reduce}
    return type(base.__name__, (base,), members)


def _rebuild(base: Any, items: dict[str, Any]) -> Any:
    return without_logits(base)(**items)
