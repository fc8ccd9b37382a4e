"""Triton functions from generated text, for kernels whose number of arguments varies."""

import linecache
import re
import zlib
from collections.abc import Iterable
from typing import Any

import triton
import triton.language as tl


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
