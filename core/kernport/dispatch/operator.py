"""Turns a spec into a function that works with autograd and tracing.

An eager call never enters the registered `torch.ops.kernport` op, which would double its host cost.
"""

from __future__ import annotations

import functools
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, Generic, ParamSpec, TypeVar, cast

import torch
from torch._C._autograd import _get_current_graph_task_keep_graph as _graph_is_kept
from torch.compiler import is_dynamo_compiling

from kernport.backends.scope import Scope, current_scope, current_token
from kernport.dispatch.execution import Run, execute, find_run, no_kernel_error, reference_call
from kernport.dispatch.interception import (
    has_only_reference,
    has_subclass,
    is_eager,
    is_intercepted,
    is_seldom_faster,
    is_strict,
    is_watched,
    needs_reference,
    wants_gradient,
)
from kernport.dispatch.schemas import TensorArguments
from kernport.dispatch.sealing import sealed
from kernport.dispatch.updates import Updates, updates_of
from kernport.planning import plan_cache, tally
from kernport.planning.foresight import foresee
from kernport.planning.plan import Plan
from kernport.planning.plan_cache import Settled
from kernport.records import API_VERSION, Needless, OpSpec, Options, Stage, Tensors, as_tuple

P = ParamSpec("P")
R = TypeVar("R")

_UNTRACEABLE = "it is traced, and the size of its result depends on values"
_library = torch.library.Library("kernport", "FRAGMENT")

subclass_handlers: list[Callable[[Operator[..., Any], str, Tensors, Options], Any]] = []
"""Each may run a call on tensor subclasses before the reference gets it, or return `NotImplemented`."""
_operators: dict[Callable[..., Any], Operator[..., Any]] = {}


class Operator(Generic[P, R]):
    """An op made callable. `function` has the signature of the spec's reference."""

    def __init__(self, spec: OpSpec[P, R]) -> None:
        self.spec = spec
        self._visible = 0 if spec.results == 1 else spec.results and slice(spec.results)
        """Picks what the caller gets from the forward's outputs; None is all of them."""
        stages = API_VERSION, spec.forward.schema, spec.backward and spec.backward.schema
        self._stamp = f" {zlib.crc32(repr(stages).encode()):x}"
        """Follows a traced call's scope, or torch.compile's cache would serve another release's backward."""
        self._updates = updates_of(spec)
        self._forward_op = self._register(spec.name, spec.forward, self._updates)
        self._tensor_arguments = TensorArguments(self._forward_op)
        if spec.backward:
            self._backward_op = self._register(f"{spec.name}_backward", spec.backward)
        if spec.is_differentiable:
            self._apply = self._autograd_apply()
            torch.library.register_autograd(
                self._forward_op, self._traced_backward, setup_context=self._traced_save, lib=_library
            )
        self.function = self._public_function()
        if spec.wrap:
            self.function = spec.wrap(spec, self.function)
        _operators[self.function] = self

    def _public_function(self) -> Callable[P, R]:
        spec, arguments, call_staged = self.spec, self.spec.arguments, self.call_staged
        find_shortcuts, is_grad_enabled = plan_cache.shortcuts.get, torch.is_grad_enabled

        def function(*args: P.args, **kwargs: P.kwargs) -> Any:
            staged = arguments(*args, **kwargs)
            token = current_token()
            if isinstance(staged, str):
                outputs = spec.reference(*args, **kwargs)  # bad arguments raise PyTorch's error first
                _decline(spec.name, False, token, staged)
                return outputs
            tensors, options = staged
            if not is_intercepted():
                try:
                    shortcuts = find_shortcuts((spec, token, options, is_grad_enabled(), len(tensors)), ())
                except TypeError:  # an option that cannot be hashed
                    shortcuts = ()
                for matches, run in shortcuts:
                    if matches(*tensors):
                        return run(*tensors)
            return call_staged(token, tensors, options)

        # torch.compile counts recompiles per code object, so ops must not share one.
        function.__code__ = function.__code__.replace(co_name=spec.name)
        functools.update_wrapper(function, spec.reference)
        function.__module__, function.__name__, function.__qualname__ = "kernport.ops", spec.name, spec.name
        return cast(Callable[P, R], function)

    def call_staged(self, token: str, tensors: Tensors, options: Options) -> Any:
        """The op, on the tensors and options that the spec's `arguments` gives."""
        if is_eager(tensors):
            return self._eager_run(token, tensors, options)(*tensors)
        if has_subclass(tensors):
            for handler in subclass_handlers:
                if (results := handler(self, token, tensors, options)) is not NotImplemented:
                    return results
        if is_watched(tensors):
            run = functools.partial(self._traced, self.spec.forward, token, options=options)
            registered = Settled(lambda *tensors: run(tensors), has_kernel=False)
            return self._public_run(token, tensors, options, registered)(*tensors)
        outputs = self._traced(self.spec.forward, token, tensors, options)
        results = outputs if self._visible is None else outputs[self._visible]
        return self.spec.present(results, options) if self.spec.present else results

    def _eager_run(self, token: str, tensors: Tensors, options: Options) -> Run:
        def wrap(settled: Settled) -> Run:
            if self._updates:
                settled = settled._replace(run=self._updates.counting(settled.run))
            return self._public_run(token, tensors, options, settled)

        key = self.spec, token, options, torch.is_grad_enabled(), len(tensors)
        return find_run(self.spec, self.spec.forward, token, tensors, options, shortcut=key, wrap=wrap)

    def _public_run(self, token: str, tensors: Tensors, options: Options, settled: Settled) -> Run:
        """The forward stage's run, with autograd and with the results that the caller gets."""
        spec, visible, present, run = self.spec, self._visible, self.spec.present, settled.run
        has_backward = spec.is_differentiable and wants_gradient(*tensors)
        may_fall_back = has_backward and spec.falls_back_whole
        # The reference and the registered op both bring their own backward.
        if has_backward and (settled.has_kernel or not may_fall_back):
            apply, call = self._apply, (run, options, token)
            results: Run = lambda *tensors: apply(*tensors, call)  # noqa: E731
        else:
            results = run if visible is None else lambda *tensors: run(*tensors)[visible]
        if may_fall_back:
            results = sealed(results, self._updates.positions if self._updates else ())
        return (lambda *tensors: present(results(*tensors), options)) if present else results

    def _autograd_apply(self) -> Any:
        spec, save, visible = self.spec, self._save, self._visible
        backward = self._backward if spec.backward else self._by_formula

        # A plain `forward(ctx, ...)`: `setup_context` costs tens of microseconds a call.
        def forward(ctx: Any, *arguments: Any) -> Any:
            tensors, (run, options, token) = arguments[:-1], arguments[-1]
            outputs = run(*tensors)
            save(ctx, token, tensors, options, outputs)
            return outputs if visible is None else outputs[visible]

        # Compiled autograd traces only a plain function.
        methods = {
            "forward": staticmethod(forward),
            "backward": staticmethod(lambda ctx, *upstream: backward(ctx, ctx.needs_input_grad, upstream)),
        }
        function = type(f"Kernport{spec.name.title().replace('_', '')}", (torch.autograd.Function,), methods)
        # `Function.apply` adds microseconds to look for torch.func, which `is_intercepted` has ruled out.
        return super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def _save(self, ctx: Any, token: str, tensors: Tensors, options: Options, outputs: Any) -> None:
        backward = self.spec.backward or self.spec.formula
        assert backward is not None
        saved, ctx.options = backward.save(tensors, options, as_tuple(outputs), ctx.needs_input_grad)
        ctx.save_for_backward(*saved)
        ctx.token = token  # backward runs on another thread, and after the scope has ended

    def _backward(self, ctx: Any, needs_grad: Sequence[bool], upstream: Tensors) -> Tensors:
        spec, stage = self.spec, self.spec.backward
        assert stage is not None
        tensors, options = (*upstream[: spec.results], *ctx.saved_tensors), ctx.options
        if stage.overwrites and (_graph_is_kept() or not is_eager(tensors)):
            options = (*options[:-1], False)
        outputs = self.run_stage(stage, ctx.token, tensors, options)
        gradients = stage.spread(*as_tuple(outputs)) if stage.spread else as_tuple(outputs)
        return _where_needed(gradients, needs_grad)

    def _by_formula(self, ctx: Any, needs_grad: Sequence[bool], upstream: Tensors) -> Tensors:
        assert self.spec.formula is not None
        call = functools.partial(call_in_scope, ctx.token)
        given = (*upstream[: self.spec.results], *ctx.saved_tensors, *ctx.options)
        return _where_needed(self.spec.formula.gradients(call, needs_grad, *given), needs_grad)

    def run_stage(self, stage: Stage, token: str, tensors: Tensors, options: Options) -> Any:
        """For the body of an `autograd.Function`, where only `create_graph` has gradients enabled."""
        if torch.is_grad_enabled():
            return stage.reference(*tensors, *options)
        if is_eager(tensors):
            return execute(self.spec, stage, token, tensors, options)
        return self._traced(stage, token, tensors, options)

    def _register(self, name: str, stage: Stage, updates: Updates | None = None) -> Any:
        name = re.sub(r"\W", "_", name)  # for `backend::name`
        schema = updates.functional_schema(stage.schema) if updates else stage.schema
        _library.define(name + schema.replace(") ->", ", str scope) ->", 1), tags=torch.Tag.pt2_compliant_tag)
        op = getattr(torch.ops.kernport, name).default
        split = TensorArguments(op).split
        # In here, it is too late to get PyTorch's backward.
        token_of = _insisting if self.spec.falls_back_whole and stage is self.spec.forward else _unstamped

        def run(*arguments: Any) -> Any:
            tensors, others = split(arguments[:-1])
            options = tuple(tuple(other) if isinstance(other, list) else other for other in others)
            call = functools.partial(execute, self.spec, stage, token_of(arguments[-1]), options=options)
            return updates.on_copies(call, tensors) if updates else call(tensors)

        def run_on_meta(*arguments: Any) -> Any:
            tensors, options = split(arguments[:-1])
            if updates:
                return updates.on_copies(lambda copies: reference_call(stage, options, *copies), tensors)
            return reference_call(stage, options, *tensors)

        _library.impl(name, run, "CompositeExplicitAutograd")
        # A Meta kernel serves fake tensors too, and `register_fake` would read source files at import.
        _library.impl(name, run_on_meta, "Meta")
        return op

    def _traced(self, stage: Stage, token: str, tensors: Tensors, options: Options) -> Any:
        """Everything but an eager call on plain tensors."""
        untraceable = "it is traced, and updates lists" if self.spec.updates else _UNTRACEABLE
        if reason := needs_reference(tensors) or (None if stage.traceable else untraceable):
            outputs = stage.reference(*tensors, *options)  # bad arguments raise PyTorch's error first
            _decline(self.spec.name, stage is not self.spec.forward, token, reason)
            return outputs
        # Where no backend could take the call, let the compiler see the op and fuse it.
        is_fusable = is_dynamo_compiling() and not stage.reads_values
        if is_fusable and has_only_reference(self.spec.name, tensors[0].device, token):
            return stage.reference(*tensors, *options)
        if stage is self.spec.forward:
            if is_seldom_faster(self.spec.name, tensors[0].device, token):
                return stage.reference(*tensors, *options)
            outputs = self._forward_op(
                *self._tensor_arguments.grouped(tensors), *options, token + self._stamp
            )
            return self._updates.copy_back(tensors, outputs) if self._updates else outputs
        return self._backward_op(*tensors, *options, token + self._stamp)

    def _traced_save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        tensors, options = self._tensor_arguments.split(inputs[:-1])
        self._save(ctx, _unstamped(inputs[-1]), tensors, options, output)
        if self.spec.backward and self.spec.backward.overwrites:  # this op's caller holds all its outputs
            ctx.options = (*ctx.options[:-1], False)
        if self.spec.results:
            ctx.mark_non_differentiable(*(kept for kept in output[self.spec.results :] if kept is not None))

    def _traced_backward(self, ctx: Any, *upstream: Any) -> Tensors:
        needs_grad, others = self._tensor_arguments.split(ctx.needs_input_grad)
        backward = self._backward if self.spec.backward else self._by_formula
        absent = [other if other == [] else None for other in others]  # an empty list passes for tensors
        return (*self._tensor_arguments.grouped(backward(ctx, needs_grad, upstream)), *absent)


def _where_needed(gradients: Tensors, needs_grad: Sequence[bool]) -> Tensors:
    """One for each input, though a backward may have fewer outputs, or further ones."""
    paired = zip_longest(gradients[: len(needs_grad)], needs_grad)
    return tuple([gradient if needed else None for gradient, needed in paired])


def call_in_scope(token: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    operator = _operators[function]
    staged = operator.spec.arguments(*args, **kwargs)
    if isinstance(staged, str):
        _decline(operator.spec.name, False, token, staged)
        return operator.spec.reference(*args, **kwargs)
    return operator.call_staged(token, *staged)


def foresee_call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Starts to compile what such a call of an op will need."""
    spec = _operators[function].spec
    if not isinstance(staged := spec.arguments(*args, **kwargs), str):
        foresee(spec, spec.forward, current_scope(), staged[0][0].device, *staged)


def _decline(op: str, backward: bool, token: str, reason: str) -> None:
    if is_strict(token) and not isinstance(reason, Needless):
        raise no_kernel_error(Plan(op=op, backward=backward, reason=reason))
    if not is_dynamo_compiling():
        tally.count_fallback(tally.stage_name(op, backward), reason)


def _unstamped(scope: str) -> str:
    """The scope is a JSON object. No line break may part the two: Inductor copies them into a comment."""
    return scope[: scope.rindex("}") + 1]


@functools.lru_cache(maxsize=64)
def _insisting(scope: str) -> str:
    return replace(Scope.decode(_unstamped(scope)), insists=True).encode()
