"""Triton functions from generated text, for kernels whose number of arguments varies."""

import linecache
import re
import zlib
from collections.abc import Iterable, Sequence
from textwrap import indent
from typing import Any

import triton
import triton.language as tl

from kernport.tuning.sizes import ceil_div

_FAN_OUT = 4


def jit_source(
    source: str, helpers: Iterable[Any], aliases: Iterable[tuple[str, Any]] = (), **options: Any
) -> Any:
    """`triton.jit(**options)` of the one function in `source`, which can call the Triton `helpers`, and
    others under their `aliases`."""
    name = re.findall(r"^def (\w+)", source, re.MULTILINE)[0]
    filename = f"<kernport {name} {zlib.crc32(source.encode()):x}>"
    linecache.cache[filename] = len(source), None, source.splitlines(True), filename  # Triton reads it back
    namespace = {"__name__": __name__, "tl": tl} | {helper.fn.__name__: helper for helper in helpers}
    namespace.update(aliases)
    exec(compile(source, filename, "exec"), namespace)
    return triton.jit(namespace[name], **options)


def search_slots(statements: Sequence[str], slots: range) -> str:
    """Nested range checks that run the statements of the slot that holds `block`.

    Slot i has the blocks from `first_i`, and the last slot ends at `n_blocks`.

    With `else`, LLVM would merge the branches, and load every slot's arguments into registers.
    """
    if len(slots) == 1:
        return statements[slots[0]]
    step, checks = ceil_div(len(slots), _FAN_OUT), []
    for part in (slots[at : at + step] for at in range(0, len(slots), step)):
        end = f"first_{part.stop}" if part.stop < len(statements) else "n_blocks"
        checks += [
            f"if (first_{part.start} <= block) & (block < {end}):",
            indent(search_slots(statements, part), "    "),
        ]
    return "\n".join(checks)
