"""A function's replacements, each for the state of its module and of the code around it that was traced.

A call takes the first whose guards hold. If none does, the code is traced again, so whatever other code
changes takes effect, and a kernel still runs if the result is a form that it has.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Graph

from kernport.dispatch.checkpointing import as_in_forward
from kernport.errors import summarize
from kernport.integrations.models.calls import left_to
from kernport.integrations.models.probing import isolated
from kernport.integrations.models.tracing.graphs import inputs_of
from kernport.integrations.models.tracing.guards import Guards
from kernport.integrations.models.tracing.sandbox import Sandbox
from kernport.integrations.models.tracing.symbols import Untraceable

_MAX_RETRACES = 32
"""After a `patch`. Further misses are left to their own code: an attribute may change at every step."""
_ANY_TENSOR = torch.empty(0, device="meta")


@dataclass(frozen=True, kw_only=True)
class Trace:
    graph: Graph
    module: Any
    """None for a plain function."""
    self_name: str
    guards: Guards
    sources: Mapping[str, str]
    """The name in a guard of each parameter that the graph reads."""
    obstacles: Mapping[str, str] = field(default_factory=dict)
    """Why a child that might be an activation is only called."""


class RMSNorm(NamedTuple):
    """One call of a norm, as `rms_norm`'s arguments."""

    weight: str | None
    """Its parameter's name."""
    eps: float
    offset: float
    dtype: torch.dtype


class Readers(NamedTuple):
    """The linear layers that alone read a forward's input."""

    keyword: str
    children: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """What a rule makes of a module that has its part: an `op` and a `forward`, or the `reason` for none."""

    part: str | None
    op: str | None = None
    forward: Callable[..., Any] | None = None
    """For a trace, a function of the module and the graph's inputs."""
    reason: str = ""
    # For the fusions across modules:
    rms_norm: Callable[[Any, Tensor], RMSNorm | None] | None = None
    """From a norm and its input."""
    tables: Callable[..., tuple[Tensor, ...]] | None = None
    """As `forward`, for a rotation in `rope`'s form, but it only gives that op's `cos` and `sin`."""
    readers: Readers | None = None
    mlp: tuple[str, ...] = ()
    """The gate, up and down projections. While they are plain, the op is `gated_mlp`."""


TraceRule = Callable[[Trace], Verdict | None]


@dataclass(frozen=True, kw_only=True)
class Variant:
    function: Any
    holds: Callable[..., bool]
    verdict: Verdict
    run: Callable[..., Any] | None = None
    """It takes the function's arguments, as `holds` does."""
    tables: Callable[..., Any] | None = None
    """The verdict's, likewise."""
    inlined: Sequence[str] = ()


class Variants:
    def __init__(self, rules: Callable[[], Sequence[TraceRule]], *, is_method: bool) -> None:
        self._rules, self._is_method = rules, is_method
        self.known: list[Variant] = []
        self._retraces = 0

    def choose(
        self, caller: Any, part: str, name: str, theirs: Any, function: Any, args: Any, kwargs: Any
    ) -> Any:
        """What to call in place of `theirs`, whose code is `function`."""
        variant = as_in_forward(caller, self.find(function, args, kwargs))
        if variant is not None and variant.run is not None and variant.verdict.part == part:
            return variant.run
        return left_to(theirs, name, (variant and variant.verdict.reason) or "other code has changed it")

    def find(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Variant | None:
        for variant in self.known:
            if variant.function is function and variant.holds(*args, **kwargs):
                return variant
        # The compiler fuses what is left.
        if is_dynamo_compiling() or self._retraces >= _MAX_RETRACES or not isinstance(function, FunctionType):
            return None
        self._retraces += 1
        return self._learn(function, args, kwargs)

    def foresee(self, function: Any, module: Any = None, given: Mapping[str, Any] = {}) -> Variant | None:
        """For a likely call: tensors for the required parameters that are not `given`, or for Nones too."""
        if not isinstance(function, FunctionType):
            return None
        self._retraces = 0
        for fills_nones in False, True:
            args, kwargs = _likely_call(function, [module] * self._is_method, given, fills_nones)
            known = (each for each in self.known if each.function is function and each.holds(*args, **kwargs))
            variant = next(known, None) or self._learn(function, args, kwargs)
            if variant.run:
                break
        return variant

    def _learn(self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Variant:
        arguments = inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
        variant = isolated(self._examine, function, arguments, self._rules())
        self.known.append(variant)
        return variant

    def _examine(
        self, function: FunctionType, arguments: inspect.BoundArguments, rules: Sequence[TraceRule]
    ) -> Variant:
        guards, run, tables = Guards(), None, None
        sandbox = Sandbox(guards)
        self_name, module = next(iter(arguments.arguments.items())) if self._is_method else ("None", None)
        try:
            graph = sandbox.trace(function, arguments, is_method=self._is_method)
        except Untraceable as error:
            verdict = Verdict(part=None, reason=str(error))
        else:
            trace = Trace(
                graph=graph,
                module=module,
                self_name=self_name,
                guards=guards,
                sources=sandbox.sources(),
                obstacles=sandbox.obstacles,
            )
            verdict = _best(rules, trace)
        if verdict.forward:
            inputs = ", ".join([self_name, *(str(node.target) for node in inputs_of(graph))])
            run, tables = (
                each and guards.with_signature(function, f"{guards.constant(each)}({inputs})")
                for each in (verdict.forward, verdict.tables)
            )
        holds, inlined = guards.check(function), sandbox.inlined
        return Variant(
            function=function, holds=holds, verdict=verdict, run=run, tables=tables, inlined=inlined
        )


def _likely_call(
    function: FunctionType, args: list[Any], given: Mapping[str, Any], fills_nones: bool
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    parameters, kwargs = [*inspect.signature(function, follow_wrapped=False).parameters.values()], {}
    for each in parameters[len(args) :]:
        if "VAR" not in each.kind.name and (
            each.default is each.empty or (fills_nones and each.default is None)
        ):
            if each.kind is each.POSITIONAL_ONLY:
                args.append(_ANY_TENSOR)
            else:
                kwargs[each.name] = given.get(each.name, _ANY_TENSOR)
    return tuple(args), kwargs


def _best(rules: Sequence[TraceRule], trace: Trace) -> Verdict:
    """The first replacement, or else the first reason."""
    refusal = None
    for rule in rules:
        try:
            verdict = rule(trace)
        except Exception as error:  # a probe runs other people's code, on inputs that it may not take
            verdict = Verdict(part=None, reason=f"its probe failed: {summarize(error)}")
        if verdict and verdict.forward:
            return verdict
        refusal = refusal or verdict
    return refusal or Verdict(part=None, reason="no rule has a kernel for what it computes")
