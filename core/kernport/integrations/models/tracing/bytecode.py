"""What code does that no view and no symbol would notice."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType

_UNTRACEABLE = {
    **dict.fromkeys(("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL"), "it stores a value"),
    **dict.fromkeys(("PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH"), "it has a `with` or a `try` block"),
    "IMPORT_NAME": "it imports a module",
}


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


@lru_cache(maxsize=1024)
def why_untraceable(code: CodeType) -> str | None:
    for each in _with_nested(code):
        for before, step in pairwise(dis.get_instructions(each)):
            if step.opname in _UNTRACEABLE:
                return _UNTRACEABLE[step.opname]
            if step.opname == "STORE_DEREF" and step.argval in code.co_freevars:
                return _UNTRACEABLE["STORE_GLOBAL"]
            if step.opname == "IS_OP" and before.opname != "LOAD_CONST":
                return "it compares objects with `is`"
    return None


@lru_cache(maxsize=1024)
def tests_presence(code: CodeType) -> bool:
    """Whether it may act on an attribute's being None, or absent."""
    steps = (step for each in _with_nested(code) for step in dis.get_instructions(each))
    return any(
        step.opname.endswith(("NONE", "IS_OP")) or step.argval in ("getattr", "hasattr") for step in steps
    )
