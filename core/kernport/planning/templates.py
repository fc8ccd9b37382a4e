"""Plan templates: a call that differs from earlier ones only in numbers is planned in microseconds.

Once a size, a stride or a scalar option has changed, planning is traced with a symbol in its place. The
template checks the trace's guards and redoes its arithmetic, so it gives exactly the plan that selection
would. Where a guard fails, such as at the next power of two, selection runs and leaves another template.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

import torch

from kernport.backends import caches
from kernport.backends.runtime import Runtime
from kernport.backends.scope import Scope
from kernport.launch.binding import list_bindings
from kernport.launch.codegen import listed, unrolled
from kernport.planning.plan import Plan
from kernport.records import Config, DeviceProfile, Kernel, Options, Schedule, Stage, Tensors
from kernport.symbolic.numbers import Symbol
from kernport.symbolic.rebuilding import rebuild
from kernport.symbolic.tensors import Shape, SymbolicTensor
from kernport.symbolic.trace import Trace, Untraceable, tracing
from kernport.tuning.autotuner import Tuning

Numbers = tuple[Any, ...]
"""A call's options, and then each tensor's shape and strides, or None."""
Settle = Callable[[Tensors, Options], tuple[Plan, Any]]
"""Plans a call, and gives what the caller keeps of that."""

_MAX_TEMPLATES = 32
_MAX_RECENT = 32
_EAGER_TRACES = 4
_IMMUTABLE = (
    int, float, complex, str, range, type(None), type, torch.device, torch.dtype,
    Config, DeviceProfile, Kernel, Runtime, Schedule, Scope, Stage, Tuning,
)  # fmt: skip
_VARIES = object()
_logger = logging.getLogger("kernport")


class Family:
    """Calls to one stage, in one scope, on tensors of the same ranks, dtypes, devices and alignments.

    Reading takes no lock: a lost update only costs a template or an instance.
    """

    def __init__(self, numbers: Numbers) -> None:
        self._pattern: Any = numbers
        """The latest call's numbers, with `_VARIES` for each that has ever changed."""
        self._templates: tuple[Callable[[Numbers], Any], ...] = ()
        self._recent: dict[Numbers, Any] = {}
        """A few instances, for the other layers of a step. More would only burden the garbage collector."""
        self._misses = 0
        """Since a template last served."""

    def instantiate(self, numbers: Numbers) -> Any:
        """What `settle` would give for this call, or None if no template holds for it."""
        if (found := self._recent.get(numbers)) is not None:
            return found
        for template in (templates := self._templates):
            if (found := template(numbers)) is not None:
                if template is not templates[0]:
                    self._templates = template, *[other for other in templates if other is not template]
                if len(self._recent) >= _MAX_RECENT:
                    self._recent.clear()
                self._recent[numbers], self._misses = found, 0
                return found
        return None

    def learn(self, numbers: Numbers, tensors: Tensors, settle: Settle, plan: Plan, kept: Any) -> None:
        """After a miss. `plan` and `kept` are what `settle` gave for the call itself."""
        if not plan.problem:  # an empty tensor, or a call that no kernel could take
            return
        with caches.lock:
            self._pattern = _merged(self._pattern, numbers)
            if not _varies(self._pattern):
                return
            self._misses += 1
            # A trace costs several plans, so back off where templates do not get used.
            if self._misses > _EAGER_TRACES and self._misses.bit_count() > 1:
                return
            try:
                template = _traced(self._pattern, numbers, tensors, settle, plan, kept)
            except (Exception, Untraceable) as error:  # the call has its plan, so this costs only time
                _logger.debug("%s gets no plan template: %r", plan.op, error, exc_info=True)
            else:
                self._templates = template, *self._templates[: _MAX_TEMPLATES - 1]


def _merged(pattern: Any, value: Any) -> Any:
    if isinstance(pattern, tuple) and isinstance(value, tuple) and len(pattern) == len(value):
        return tuple(map(_merged, pattern, value))
    return _VARIES if type(value) in (int, float) and pattern != value else value


def _varies(pattern: Any) -> bool:
    return pattern is _VARIES or (isinstance(pattern, tuple) and any(map(_varies, pattern)))


def _traced(
    pattern: Any, numbers: Numbers, tensors: Tensors, settle: Settle, plan: Plan, kept: Any
) -> Callable[[Numbers], Any]:
    with tracing() as trace:
        options, *layouts = _symbolic(trace, "numbers", pattern, numbers)
        stand_ins = tuple(
            layout and SymbolicTensor(tensor, *layout)
            for tensor, layout in zip(tensors, layouts, strict=True)
        )
        traced_plan, traced = settle(stand_ins, options)
        trace.emit(f"return {rebuild(trace, traced, kept, _IMMUTABLE)}")
        body, constants = "\n        ".join(trace.body()), dict(trace.constants)
        # Code can tell a symbol from a number by `type()`, and then takes a path that no guard covers.
        if _launches(traced_plan) != _launches(plan):
            raise Untraceable("the traced plan is not the call's own")
    # The errors are those of numbers that have another structure, or that selection would refuse.
    errors = "(ArithmeticError, TypeError, ValueError)"
    source = f"def unrolled(numbers):\n    try:\n        {body}\n    except {errors}:\n        return None"
    return unrolled(source, **constants)


def _symbolic(trace: Trace, variable: str, pattern: Any, value: Any) -> Any:
    """The value, with a symbol wherever the pattern varies. All else is guarded to be as it is now."""
    if pattern is _VARIES:
        trace.guard(f"type({variable}) is {type(value).__name__}")
        return Symbol(trace, variable, value)
    if not _varies(pattern):
        trace.guard(f"{variable} == {trace.constant(value)}")
        return value
    variables = [trace.new_variable() for _ in value]
    trace.emit(f"{listed(variables)}= {variable}")
    items = [_symbolic(trace, *item) for item in zip(variables, pattern, value, strict=True)]
    return Shape(items) if type(value) is torch.Size else tuple.__new__(type(value), items)


def _launches(plan: Plan) -> object:
    if not (plan.launch and plan.config and plan.problem):
        return plan.reason
    problem = plan.problem.outputs, plan.problem.copied, plan.launch.tensors
    return plan.backend, plan.kernel, problem, list_bindings(plan.launch, plan.config)
