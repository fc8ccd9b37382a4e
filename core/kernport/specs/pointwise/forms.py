"""A pointwise op's further forms: `out=`, which is in place if it names an operand, and foreach, on lists."""

import functools
import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch._C import DispatchKey, _dispatch_tls_is_dispatch_key_excluded
from torch.autograd.graph import increment_version

from kernport.backends.scope import current_token
from kernport.dispatch.execution import execute
from kernport.dispatch.interception import is_eager, is_intercepted, wants_gradient
from kernport.records import OpSpec, Options, Tensors, as_tuple
from kernport.specs.pointwise.definition import Pointwise, binder
from kernport.specs.pointwise.overlap import have_hazard, safe_to_read
from kernport.specs.pointwise.problems import result_of
from kernport.specs.pointwise.promotion import check_cast
from kernport.specs.pointwise.staging import joined, staged, unstaged

Values = Sequence[Any]
_Staged = tuple[Tensors, Options]


def has_lists(values: Values) -> bool:
    for value in values:  # noqa: SIM110 - on the warm path, where a generator costs twice as much
        if type(value) is list or type(value) is tuple:
            return True
    return False


def transposed(op: str, values: Values) -> list[Values]:
    """The arguments of each call of a foreach form. What is no list goes to all of them."""
    counts = {len(value) for value in values if type(value) in (list, tuple)}
    if len(counts) > 1:
        raise RuntimeError(
            f"{op} expects lists of one length, but got {' and '.join(map(str, sorted(counts)))}"
        )
    count = counts.pop()
    return list(zip(*(x if type(x) in (list, tuple) else [x] * count for x in values), strict=True))


def with_forms(op: Pointwise, spec: OpSpec[..., Any], functional: Callable[..., Any]) -> Callable[..., Any]:
    bind, forms = binder(op), _Forms(op, spec, functional)

    def function(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        values = bind(*args, **kwargs)
        if has_lists(values):
            return forms.foreach(values, out)
        if out is None:
            return functional(*values)
        forms.write(values, as_tuple(out))
        return out

    # torch.compile counts recompiles per code object, so ops must not share one.
    function.__code__ = function.__code__.replace(co_name=op.name)
    functools.update_wrapper(function, functional)
    out = inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None)
    vars(function)["__signature__"] = op.signature.replace(
        parameters=[*op.signature.parameters.values(), out]
    )
    return function


class _Forms:
    def __init__(self, op: Pointwise, spec: OpSpec[..., Any], functional: Callable[..., Any]) -> None:
        self._op, self._spec, self._functional = op, spec, functional
        self._are_choices = op.are_choices

    def write(self, values: Values, outs: Tensors) -> None:
        self._check_outs(outs)
        call = self._staged(values, outs)
        if call is None:
            self._write_through_autograd(values, outs)
            return
        execute(self._spec, self._spec.forward, current_token(), *call)
        _count_writes(outs)

    def foreach(self, values: Values, out: Any) -> Any:
        """`out` is a list, or for several results a tuple of lists. What is returned is grouped likewise."""
        count, several = len(values), self._op.n_results > 1
        lists = () if out is None else tuple(out) if several else (out,)
        if not all(type(each) in (list, tuple) for each in lists):
            raise TypeError(f"{self._op.name} got lists of tensors, so out must hold lists too")
        calls = [(call[:count], tuple(call[count:])) for call in transposed(self._op.name, (*values, *lists))]
        results = self._together(calls)
        if lists:
            for call in calls if results is None else ():
                self.write(*call)
            return out
        if results is None:
            results = [as_tuple(self._functional(*values)) for values, _ in calls]
        grouped = tuple(tuple(each[at] for each in results) for at in range(self._op.n_results))
        return grouped if several else grouped[0]

    def _together(self, calls: Sequence[tuple[Values, Tensors]]) -> list[Any] | None:
        """One plan for each form and dtype. None if the calls must go one by one."""
        if is_intercepted():
            return None
        groups, accesses = defaultdict[Any, dict[int, _Staged]](dict), list[tuple[Tensor, bool]]()
        for at, (values, outs) in enumerate(calls):
            if outs:
                self._check_outs(outs)
            if (call := self._staged(values, outs, is_alone=False)) is None:
                return None
            tensors, (form, *_) = call
            # No kernel takes an empty tensor, which must not cost the others theirs.
            is_empty = not all(map(Tensor.numel, tensors))
            groups[form, tensors[0].device, tensors[0].dtype, is_empty][at] = call
            if outs and not is_empty:
                written = set(map(id, outs))
                accesses += [(tensor, id(tensor) in written) for tensor in tensors]
        if have_hazard(accesses):
            return None
        results, step = list[Any]([None] * len(calls)), self._op.n_results
        for group in groups.values():
            made = as_tuple(
                execute(self._spec, self._spec.forward, current_token(), *joined([*group.values()]))
            )
            for position, at in enumerate(group):
                results[at] = made[position * step : (position + 1) * step]
        _count_writes([out for _, outs in calls for out in outs])
        return results

    def _check_outs(self, outs: Tensors) -> None:
        if len(outs) != self._op.n_results or not isinstance(outs[0], Tensor):
            raise TypeError(
                f"out must have a tensor for each of the {self._op.n_results} results of {self._op.name}"
            )

    def _staged(self, values: Values, outs: Tensors, *, is_alone: bool = True) -> _Staged | None:
        """None if autograd, a tracer or the reference must see it. A batch looks for overlaps by itself."""
        tensors = tuple([value for value in (*values, *outs) if isinstance(value, Tensor)])
        if not is_eager(tensors) or wants_gradient(*tensors):
            return None
        for out in outs:
            for tensor in tensors[: -len(outs)]:
                if tensor is out:
                    break
            else:
                self._resize(values, out)
            if is_alone:
                values = [safe_to_read(value, out) for value in values]
        call = staged(values, self._are_choices, outs)
        return None if isinstance(call, str) else call

    def _resize(self, values: Values, out: Tensor) -> None:
        """As in PyTorch, an output that is no operand takes the result's shape."""
        shapes = {value.shape for value in values if isinstance(value, Tensor) and value.dim()}
        if shapes == {out.shape} or isinstance(call := staged(values, self._are_choices), str):
            return
        layout = result_of(self._op, next(unstaged(call[0], *call[1]))).layout
        if out.shape != layout.shape:
            resized(out, layout.shape).as_strided_(layout.shape, layout.strides)

    def _write_through_autograd(self, values: Values, outs: Tensors) -> None:
        is_operand = [any(value is out for value in values) for out in outs]
        if wants_gradient(*values, *outs):
            if not all(is_operand):
                raise RuntimeError(
                    f"{self._op.name}(): functions with out=... arguments don't support automatic "
                    "differentiation, but one of the arguments requires grad."
                )
            # The backward needs the old values.
            values = [value.clone() if any(value is out for out in outs) else value for value in values]
        for out, result, stays in zip(outs, as_tuple(self._functional(*values)), is_operand, strict=True):
            check_cast(result.dtype, out.dtype)
            (out if stays else resized(out, result.shape)).copy_(result)


def resized(out: Tensor, shape: Sequence[int]) -> Tensor:
    if out.shape == shape:
        return out
    if out.numel():
        warnings.warn(
            f"An output with one or more elements was resized since it had shape {list(out.shape)}, which "
            f"does not match the required output shape {list(shape)}.",
            stacklevel=2,
        )
    return out.resize_(shape)


def _count_writes(outs: Sequence[Tensor]) -> None:
    """A kernel writes past the version counters. Inside one of ATen's ops, the dispatcher counts."""
    if outs and not _dispatch_tls_is_dispatch_key_excluded(DispatchKey.ADInplaceOrView):
        increment_version(outs)
