"""The op reference, from the registry."""

import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator

import kernport
from kernport.records import dtype_name

_INTRODUCTION = """\
# Op reference

<!-- `make reference` writes this file from the registry. -->

Every op of `kernport.ops`. [ops.md](ops.md) has their limits and where they differ from PyTorch, and
[kernels.md](kernels.md) the kernels. A kernel's full name is `<op>_<name>`, or `<op>_backward_<name>`.
A backend's own are in bold, and go first. `kernport ops` lists the same for the plugins that you have.
"""


_POINTWISE = """
## Pointwise

Each also takes `out=` and lists, as [pointwise.md](pointwise.md) describes, and has the kernel `pointwise`.
Unless a comment says more, it is the function of that name in `torch` or `torch.nn.functional`, or ATen's op.
"""


def render() -> str:
    pointwise = kernport.list_ops(family="pointwise")
    ops = [op for op in kernport.list_ops() if op.family != "pointwise"]
    links = [*(f"[{op.name}](#{op.name})" for op in ops), "and the [pointwise ops](#pointwise)"]
    index = textwrap.fill(" ".join(links), 120, break_long_words=False)
    sections = (line for op in ops for line in _section(op))
    return "\n".join([_INTRODUCTION, index, *sections, _POINTWISE, *_pointwise(pointwise), ""])


def _signature(op: kernport.OpInfo) -> str:
    return textwrap.fill(op.signature, 110, subsequent_indent=" " * (len(op.name) + 1))


def _pointwise(ops: Iterable[kernport.OpInfo]) -> Iterator[str]:
    yield "```text"
    for op in ops:
        summary = " ".join((inspect.getdoc(op.spec.reference) or "").split())
        is_usual = re.search(r"[Aa]s `torch\S+`\.$|^The gradient of", summary)
        comment = "" if is_usual else textwrap.indent(f"\n{textwrap.fill(summary, 104)}", "    # ")
        yield _signature(op) + comment
    yield "```"


def _section(op: kernport.OpInfo) -> Iterator[str]:
    spec = op.spec
    yield from (
        "",
        f"## {op.name}",
        "",
        "```text",
        _signature(op),
        "```",
        "",
        inspect.getdoc(spec.reference) or "",
        "",
    )
    dtypes = dict.fromkeys(dtype for kernel in op.kernels if not kernel.backward for dtype in kernel.dtypes)
    yield f"- Dtypes: {', '.join(map(dtype_name, dtypes))}"
    gradient = "a kernel" if spec.backward else "made of other ops" if spec.formula else "no kernel"
    yield f"- Gradient: {gradient}"
    if spec.aten:
        yield f"- `enable()` can override: {', '.join(f'`{aten.name}`' for aten in spec.aten)}"
    backends: dict[str, list[str]] = {}
    for backend in sorted({kernel.backend for kernel in op.kernels}):
        backends.setdefault(_kernels(op, [k for k in op.kernels if k.backend == backend]), []).append(backend)
    for kernels, names in backends.items():
        yield f"- Kernels on {', '.join(names)}: {kernels}"


def _kernels(op: kernport.OpInfo, kernels: list[kernport.KernelInfo]) -> str:
    if not any(kernel.dtypes for kernel in kernels):
        return "none, for lack of its dtypes"
    forward, backward = (_names(op, (k for k in kernels if k.backward == stage)) for stage in (False, True))
    return forward if backward in ("", forward) else f"{forward}; backward {backward}"


def _names(op: kernport.OpInfo, kernels: Iterable[kernport.KernelInfo]) -> str:
    names = {k.name.removeprefix(f"{op.name}_").removeprefix("backward_"): k.own for k in kernels}
    return ", ".join(f"**{name}**" if own else name for name, own in names.items())
