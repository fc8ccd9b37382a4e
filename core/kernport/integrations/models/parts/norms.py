"""Norms, in any spelling.

A trace has no branch on its input. If all its ops are smooth, it is an analytic function, so one that agrees
with a form on random rows of several magnitudes is that form.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from kernport.integrations.models.calls import LAUNCH_BOUND, is_launch_bound, is_row_major, left_to
from kernport.integrations.models.probing import Draws, agree, declared_shape, stand_in
from kernport.integrations.models.tracing import graphs
from kernport.integrations.models.tracing.graphs import compiled, name_of
from kernport.integrations.models.variants import RMSNorm, Trace, Verdict
from kernport.ops import layer_norm, rms_norm, swiglu
from kernport.records import FLOAT_DTYPES
from kernport.specs.common import is_autocast
from kernport.specs.rope.problems import is_token_major

_FUSED = {"layer_norm", "rms_norm"}
_ROOTS = {"rsqrt", "sqrt", "pow", "norm"}
_STATISTICS = {"mean", "sum", "var", "norm", *_FUSED}
_SMOOTH = {
    *_STATISTICS, *graphs.ARITHMETIC, *graphs.CASTS, *graphs.METADATA,
    "rsqrt", "sqrt", "reciprocal", "silu", "sigmoid", "view", "reshape", "floordiv",
}  # fmt: skip
_AUTOCAST_TO_FLOAT32 = {"pow", "square", "rsqrt", "reciprocal", "sum", "norm", *_FUSED}
_LEADING_SHAPES = (2, 3), (3,), (2, 1, 3)

Dtypes = dict[tuple[torch.dtype, torch.dtype], torch.dtype]
"""The result's dtype, by those of the input and the parameters."""


class _Form(NamedTuple):
    centers: bool
    eps: float
    weight: str | None
    offset: float
    bias: str | None
    gate: str | None
    """Whether the SiLU of a second input multiplies "before" or "after" the norm."""


def recognize_norm(trace: Trace) -> Verdict | None:
    calls = graphs.calls_in(trace.graph.nodes)
    names = {name_of(node) for node in calls}
    if "call_module" in names or not (names & _FUSED or (names & _STATISTICS and names & _ROOTS)):
        return None
    odd = sorted({name_of(node) for node in calls if not _is_smooth(node)})
    is_one_call = len(calls) == 1 and names <= _FUSED
    if not (odd or is_one_call) and (verdict := _whole_form(trace)):
        return verdict
    if any(node.target in (F.layer_norm, F.rms_norm) for node in calls):
        return _with_our_calls(trace.graph)
    if odd:
        return Verdict(part=None, reason=f"no kernel has a norm with {odd[0]}")
    return Verdict(part="norms", reason="no kernel has its formula")


def _is_smooth(node: Node) -> bool:
    operand: Any = node.args[0] if node.args else None
    return name_of(node) in _SMOOTH or (name_of(node) == "getitem" and name_of(operand) in graphs.METADATA)


def _whole_form(trace: Trace) -> Verdict | None:
    graph, module = trace.graph, trace.module
    names = [str(node.target) for node in graph.nodes if node.op == "get_attr"]
    count, numbers = len(graphs.inputs_of(graph)), graphs.numbers_in(graph.nodes)
    if not 1 <= count <= 2 or len(names) > 2 or any("." in name for name in names):
        return None
    shapes = [declared_shape(getattr(module, name)) for name in names]
    for name in names:
        trace.guards.require(f"{trace.sources[name]}.dim() == {getattr(module, name).dim()}")
    if any(len(shape) != 1 for shape in shapes):
        return None
    theirs, forms = compiled(graph), list(_forms(names, count, numbers))
    # Most code is right for any width. Other code has its width as a constant.
    own = [shape[-1] for shape in shapes if shape[-1]] or [n for n in numbers if type(n) is int and n > 2]
    for widths in [(24, 40), *[(width,) for width in own[:1]]]:
        probes = [_Probe(module, names, count, width) for width in widths]
        for form in forms:
            if all(probe.confirms(theirs, form, _LEADING_SHAPES[0]) for probe in probes):
                ranks = [
                    len(shape) + 1 for shape in _LEADING_SHAPES if probes[0].confirms(theirs, form, shape)
                ]
                return _replacement(
                    form, theirs, type(module).__name__, ranks if len(ranks) < len(_LEADING_SHAPES) else None,
                    widths[0] if len(widths) == 1 else None, probes[0].dtypes(theirs),
                    probes[0].dtypes(compiled(_autocast(graph))), probes[0].keeps_layout(theirs),
                )  # fmt: skip
    return None


def _forms(names: Sequence[str], count: int, numbers: Sequence[float]) -> Iterator[_Form]:
    """Its constants can only be numbers that the code has."""
    floats = [number for number in numbers if 0 < number < 1]
    parameters = dict.fromkeys(itertools.permutations([*names, None, None][:2]))
    for centers, eps, (weight, bias), offset, gate in itertools.product(
        (False, True), [*floats, 0.0], parameters, (0.0, 1.0), [None] if count == 1 else ["after", "before"]
    ):
        if (centers or not bias) and (weight or not offset):
            yield _Form(centers, float(eps), weight, offset, bias, gate)


def _parameters(form: _Form, module: Any) -> tuple[Any, Any]:
    return form.weight and getattr(module, form.weight), form.bias and getattr(module, form.bias)


def _normalize(
    form: _Form, weight: Any, bias: Any, dtype: torch.dtype, x: Tensor, gate: Any = None
) -> Tensor:
    if form.gate == "before":
        x = swiglu(gate, x)
    if form.centers:
        x = x.to(torch.promote_types(x.dtype, dtype))
        weight = weight.float() + form.offset if form.offset else weight
        weight, bias = (
            each if each is None or each.dtype == x.dtype else each.float() for each in (weight, bias)
        )
        y = layer_norm(x, (x.shape[-1],), weight, bias, form.eps).to(dtype)
    else:
        y = rms_norm(x, (x.shape[-1],), weight, form.eps, weight_offset=form.offset, dtype=dtype)
    return swiglu(gate, y).to(dtype) if form.gate == "after" else y


class _Probe:
    def __init__(self, module: Any, names: Sequence[str], count: int, width: int) -> None:
        self._draw, self._module, self._count, self._width = Draws(), module, count, width
        self._parameters = {name: self._draw(width) for name in names}

    def confirms(self, theirs: Callable[..., Any], form: _Form, leading: Sequence[int]) -> bool:
        module = stand_in(self._module, **self._parameters)
        functions = (
            partial(theirs, module),
            partial(_normalize, form, *_parameters(form, module), torch.float32),
        )
        # Epsilon, and where it is added, show only in small rows.
        scales = 1.0, 300.0, form.eps**0.5 or 1e-8
        return all(
            agree(*functions, self._inputs(leading, scale), self._parameters.values()) for scale in scales
        )

    def _inputs(self, leading: Sequence[int], scale: float = 1.0) -> list[Tensor]:
        return [self._draw(*leading, self._width, scale=scale), self._draw(*leading, self._width)][
            : self._count
        ]

    def dtypes(self, theirs: Callable[..., Any]) -> Dtypes:
        found, inputs = {}, self._inputs(_LEADING_SHAPES[0])
        for of_input, of_parameters in itertools.product(FLOAT_DTYPES, repeat=2):
            module = stand_in(
                self._module, **{name: x.to(of_parameters) for name, x in self._parameters.items()}
            )
            with suppress(RuntimeError):
                found[of_input, of_parameters] = theirs(module, *(x.to(of_input) for x in inputs)).dtype
        return found

    def keeps_layout(self, theirs: Callable[..., Any]) -> bool:
        inputs = [x.transpose(0, 1) for x in self._inputs((3, 2))]
        with suppress(RuntimeError):
            return not theirs(stand_in(self._module, **self._parameters), *inputs).is_contiguous()
        return True


def _autocast(graph: Graph) -> Graph:
    """As an accelerator's autocast would run it."""
    graph = graphs.copy_of(graph)
    for node in [node for node in graph.nodes if name_of(node) in _AUTOCAST_TO_FLOAT32]:
        for operand in node.all_input_nodes:
            with graph.inserting_before(node):
                node.replace_input_with(operand, graph.call_function(_widened, (operand,)))
    return graph


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) else value


def _replacement(
    form: _Form, theirs: Callable[..., Any], name: str, ranks: Sequence[int] | None, width: int | None,
    dtypes: Dtypes, under_autocast: Dtypes, keeps_layout: bool,
) -> Verdict:  # fmt: skip
    def result_dtype(weight: Any, x: Tensor) -> torch.dtype | None:
        key = x.dtype, (x if weight is None else weight).dtype
        dtype = dtypes.get(key)
        return None if under_autocast.get(key) != dtype and is_autocast(x) else dtype

    def has_shapes(weight: Any, bias: Any, x: Tensor) -> bool:
        shape = x.shape
        fits = (
            len(shape) > 0
            and (ranks is None or len(shape) in ranks)
            and (width is None or shape[-1] == width)
        )
        for each in weight, bias:
            fits = fits and (each is None or each.shape == (shape[-1],))
        return fits and (bias is None or bias.dtype == (x if weight is None else weight).dtype)

    def forward(module: Any, x: Tensor, *gate: Tensor) -> Any:
        weight, bias = _parameters(form, module)
        if (dtype := result_dtype(weight, x)) is None:
            return left_to(theirs, name, "no kernel has its dtypes")(module, x, *gate)
        fits = has_shapes(weight, bias, x)
        for each in gate:
            fits = fits and each.shape == x.shape and each.dtype == x.dtype and is_row_major(each)
        if fits and (not keeps_layout or is_row_major(x)):
            return _normalize(form, weight, bias, dtype, x, *gate)
        if fits and not gate and _is_by_token(x):
            return _normalize(form, weight, bias, dtype, x.transpose(1, 2)).transpose(1, 2)
        return left_to(theirs, name, "no kernel has its shapes or its layout")(module, x, *gate)

    def as_rms_norm(module: Any, x: Tensor) -> RMSNorm | None:
        weight, _ = _parameters(form, module)
        dtype, has_layout = result_dtype(weight, x), is_row_major(x) or (keeps_layout and _is_by_token(x))
        fits = has_layout and has_shapes(weight, None, x)
        return RMSNorm(form.weight, form.eps, form.offset, dtype) if dtype and fits else None

    if form.centers:
        return Verdict(part="norms", op="layer_norm", forward=forward)
    return Verdict(part="norms", op="rms_norm", forward=forward, rms_norm=None if form.gate else as_rms_norm)


def _is_by_token(x: Tensor) -> bool:
    return is_token_major(x) and is_row_major(x.transpose(1, 2))


def _with_our_calls(graph: Graph) -> Verdict:
    """For code around PyTorch's fused norms, whose arguments the ops share."""
    graph = graphs.copy_of(graph)
    for node in graph.nodes:
        if node.target in (F.layer_norm, F.rms_norm):
            op = name_of(node)
            node.target = _layer_norm if op == "layer_norm" else _rms_norm
    return Verdict(part="norms", op=op, forward=compiled(graph))


def _layer_norm(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    function = left_to(F.layer_norm, "layer_norm", LAUNCH_BOUND) if is_launch_bound(input) else layer_norm
    # A vision tower's residual stream is often transposed. The op would copy it in both of its passes.
    return function(input if input.stride(-1) == 1 else input.contiguous(), *args, **kwargs)


def _rms_norm(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    function = left_to(F.rms_norm, "rms_norm", LAUNCH_BOUND) if is_launch_bound(input) else rms_norm
    return function(input, *args, **kwargs)
