"""Runs `@triton.jit` functions on CPU tensors, in a process that can still compile them.

Only this module, `plain_operators` and `type_cache` use the private parts of Triton's interpreter. The
language is patched for the length of one launch, under the lock that compiles take too.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language import core  # noqa: F401 - `_patch_lang` patches the modules among our globals
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from kernport.backends import caches
from kernport.errors import KernelError
from kernport.launch import ahead
from kernport.launch.binding import Binding, is_constexpr, parameters_of
from kernport.records import Runner, Table, TensorInfo
from kernport.simulator.assembly import MODELS
from kernport.simulator.patches import restored
from kernport.simulator.plain_operators import use_plain_operators
from kernport.simulator.replay import replayable
from kernport.simulator.type_cache import reuse_types

_FLOAT8 = {
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5b16": torch.float8_e5m2fnuz,
}


def load_in_interpreter(binding: Binding) -> Runner:
    @replayable
    def run(*tensors: torch.Tensor | None) -> None:
        interpret(binding.function, binding.grid, (*binding.arguments(tensors), *binding.scalars.values()))

    def launch(*tensors: torch.Tensor | None) -> None:
        _check_as_declared(binding.tensors, tensors)
        run(*tensors)

    def launch_with_tables(*arguments: Any) -> None:
        """It is never replayed, because addresses are among its values."""
        tensors, reached = list(arguments), list[torch.Tensor]()
        for at, (info, items) in enumerate(zip(binding.tensors, arguments, strict=True)):
            if isinstance(info, Table):
                if info.pointee:
                    _check_as_declared([info.pointee] * info.shape[0], items)
                    reached += items
                numbers = [tensor.data_ptr() for tensor in items] if info.pointee else items
                tensors[at] = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        _check_as_declared(binding.tensors, tensors)
        interpret(binding.function, binding.grid, (*tensors, *binding.scalars.values()), reached)

    return launch_with_tables if any(isinstance(info, Table) for info in binding.tensors) else launch


def interpret(function: Any, grid: Sequence[int], values: Sequence[Any], reached: Sequence[Any] = ()) -> None:
    """`values` are for all of the function's parameters, in order. Its tables lead to those `reached`."""
    described = [getattr(value, "base", value) for value in (*values, *reached)]
    with _interpreting([value for value in described if isinstance(value, torch.Tensor)], bool(reached)):
        arguments = [
            value if is_constexpr(parameter) else _to_triton(value)
            for parameter, value in zip(parameters_of(function.fn), values, strict=True)
        ]
        rewritten = _rewritten(function.fn)
        interpreter.interpreter_builder.set_grid_dim(*grid)
        for program in itertools.product(*map(range, grid)):
            interpreter.interpreter_builder.set_grid_idx(*program)
            rewritten(*arguments)


def _check_as_declared(declared: Sequence[TensorInfo | None], tensors: Sequence[torch.Tensor | None]) -> None:
    """A compiled kernel trusts what was bound, so a mismatch would be silent on hardware."""
    for position, (info, tensor) in enumerate(zip(declared, tensors, strict=True)):
        actual = None if tensor is None else TensorInfo.of(tensor)
        if info is None and actual is None:
            continue
        if not info or not actual or info.dtype != actual.dtype or info.aligned > actual.aligned:
            raise KernelError(f"tensor {position} was bound as {info} but launched as {actual}")


def _to_triton(value: Any) -> Any:
    if isinstance(value, float):  # `tl.full` would drop the sign of a zero
        return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
    if isinstance(value, bool):
        return tl.full((), value, tl.int1)
    # The interpreter would make these unsigned, where the compiler makes them int64.
    if type(value) is int and 2**31 <= value < 2**32:
        return tl.full((), value, tl.int64)
    return interpreter._implicit_cvt(value)


@cache
def _rewritten(function: Callable[..., Any]) -> Any:
    return interpreter.InterpretedFunction(function).rewrite()


@contextmanager
def _interpreting(tensors: Sequence[torch.Tensor], has_tables: bool = False) -> Iterator[None]:
    with caches.lock, np.errstate(all="ignore"), warnings.catch_warnings():
        ahead.finish()
        warnings.filterwarnings("ignore", "All-NaN")
        # This imports more of Triton on first use, which would keep the patched language for good.
        interpreter._implicit_cvt(2)
        builder = interpreter.interpreter_builder
        classes = JITFunction, interpreter.InterpretedFunction, interpreter.ReduceOps, interpreter.ScanOps
        with restored(builder, interpreter, *classes), _interpreted_language():
            # Outside debug mode these checks are computed and then dropped, which is slow.
            builder.options = replace(builder.options, sanitize_overflow=False)
            reuse_types()
            use_plain_operators()
            _route_helper_calls()
            _fix_arithmetic(builder)
            _fix_reductions()
            builder.create_inline_asm = _run_assembly
            _guard_memory(builder, tensors, has_tables)
            yield


@contextmanager
def _interpreted_language() -> Iterator[None]:
    with restored(tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.block_type):
        patches = interpreter._patch_lang(_interpreting.__wrapped__)  # type: ignore[attr-defined]
        try:
            yield
        finally:
            if patches:  # Triton 3.6 and up patch more than those, and can undo it
                patches.restore()


def _route_helper_calls() -> None:
    def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _rewritten(function.fn)(*args, **kwargs)

    def as_method(function: Any) -> Callable[..., Any]:
        return lambda *args, **kwargs: call(function, *args, **kwargs)

    JITFunction.__call__ = call
    interpreter.InterpretedFunction.__call__ = call
    for name, member in list(vars(tl.tensor).items()):
        if isinstance(member, JITFunction):
            setattr(tl.tensor, name, as_method(member))
    # NumPy 2.4 no longer turns a one-element array into an int, which run-time loop bounds need.
    tl.tensor.__index__ = lambda tensor: int(tensor.handle.data.item())


def _fix_arithmetic(builder: Any) -> None:
    """The interpreter keeps bfloat16 and fp8 as integers: it casts them wrongly, and computes on the bits."""
    cast, binary, histogram = builder.cast_impl, builder.binary_op, builder.create_histogram

    def widen(handle: Any) -> Any:
        if dtype := _FLOAT8.get(handle.dtype.scalar.name):
            return interpreter.TensorHandle(torch.tensor(handle.data).view(dtype).float().numpy(), tl.float32)
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def narrow(values: Any) -> Any:
        rounded = torch.from_numpy(np.array(values, dtype=np.float32)).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def fixed_cast(source: Any, target: Any) -> Any:
        if dtype := _FLOAT8.get(target.scalar.name):
            rounded = torch.tensor(widen(source).data).to(dtype)
            return interpreter.TensorHandle(rounded.view(torch.uint8).numpy(), target.scalar)
        return narrow(widen(source).data) if target.scalar == tl.bfloat16 else cast(widen(source), target)

    def fixed_binary(left: Any, right: Any, operator: Any) -> Any:
        result = binary(widen(left), widen(right), operator)
        if result.data.dtype == bool:  # it keeps the operands' type, which spoils a scalar used as a mask
            return interpreter.TensorHandle(result.data, tl.int1)
        return narrow(result.data) if left.dtype.scalar == tl.bfloat16 else result

    def fixed_dot(a: Any, b: Any, sums: Any, *_: Any) -> Any:
        # In float32, some CPUs' BLAS rounds a product and its transpose differently, as no chip does.
        product = np.matmul(widen(a).data, widen(b).data, dtype=np.float64).astype(sums.data.dtype)
        return interpreter.TensorHandle(product + sums.data, sums.dtype.scalar)

    def fixed_histogram(*args: Any) -> Any:
        # Triton 3.2's leaves the counts as NumPy's int64, which a store then writes whole.
        return interpreter.TensorHandle(histogram(*args).data.astype(np.int32), tl.int32)

    builder.cast_impl = fixed_cast
    builder.create_histogram = fixed_histogram
    builder.create_fp_to_fp = lambda source, target, rounding: fixed_cast(source, target)
    builder.binary_op = fixed_binary
    builder.create_dot = fixed_dot
    builder.get_int1_ty = lambda: tl.int1
    builder.get_int1 = lambda value: interpreter.TensorHandle(np.array([value], dtype=bool), tl.int1)
    builder.get_bf16 = lambda value: narrow([value])
    # It has no type of its own for AMD's flavours.
    to_ir = tl.dtype.to_ir
    tl.dtype.to_ir = lambda dtype, builder: dtype if dtype.name in _FLOAT8 else to_ir(dtype, builder)


def _fix_reductions() -> None:
    """For a function that it does not know, the interpreter makes one call an element. And Triton 3.2's
    leaves a sum of int32 as NumPy's int64, which a store then writes whole."""
    one_by_one, to_tensor = interpreter.ReduceOps.generic_reduce, interpreter.ReduceOps.to_tensor

    def as_declared(self: Any, values: Any, dtype: Any) -> Any:
        return to_tensor(self, np.asarray(values).astype(interpreter._get_np_dtype(dtype)), dtype)

    def reduce(self: Any, tiles: Sequence[Any]) -> Any:
        while self.axis is not None and (length := tiles[0].handle.data.shape[self.axis]) > 1:
            halves = [
                self.to_tensor(np.take(tile.handle.data, range(first, length, 2), self.axis), tile.dtype)
                for first in (0, 1)
                for tile in tiles
            ]
            combined = _rewritten(self.combine_fn.fn)(*halves)
            tiles = combined if isinstance(combined, tuple) else (combined,)
        return one_by_one(self, tuple(tiles))

    def cumsum(self: Any, tile: Any) -> Any:
        """By doubling, as a warp scans. NumPy's adds one term at a time, and so rounds far more often."""
        sums = np.moveaxis(tile.handle.data.copy(), self.axis, 0)
        for shift in (1 << step for step in range((len(sums) - 1).bit_length())):
            sums[shift:] = sums[shift:] + sums[:-shift]
        return [self.to_tensor(np.moveaxis(sums, 0, self.axis), tile.dtype)]

    interpreter.ScanOps.cumsum = cumsum
    interpreter.ReduceOps.generic_reduce = reduce
    interpreter.ReduceOps.to_tensor = interpreter.ScanOps.to_tensor = as_declared


def _run_assembly(text: str, _: str, operands: Sequence[Any], types: Sequence[Any], *__: Any) -> Any:
    if text not in MODELS:
        raise KernelError(f"the simulator needs a model of {text!r}: see kernport.kernels.assembly")
    (declared,), result = types, MODELS[text](*(operand.data for operand in operands))
    shape = declared.shape if declared.is_block() else [1]
    values = np.full(shape, 0 if result is None else result, interpreter._get_np_dtype(declared.scalar))
    return SimpleNamespace(get_result=lambda _: interpreter.TensorHandle(values, declared.scalar))


def _writable(value: Any) -> Any:
    """The interpreter's C++ refuses NumPy's broadcast views of one element."""
    if isinstance(value, interpreter.TensorHandle) and not value.data.flags.writeable:
        return interpreter.TensorHandle(value.data.copy(), value.dtype)
    return value


def _guard_memory(builder: Any, tensors: Sequence[torch.Tensor], has_tables: bool) -> None:
    """The interpreter follows raw pointers, so a missing mask would corrupt the process."""
    extents = [
        (tensor.data_ptr(), tensor.data_ptr() + TensorInfo.of(tensor).span * tensor.element_size())
        for tensor in tensors
    ]

    def is_within(first: int, last: int) -> bool:
        return any(start <= first and last < end for start, end in extents)

    def guard(method: str, verb: str, pointers_at: int, mask_at: int) -> None:
        original = getattr(builder, method)

        def guarded(*args: Any, **kwargs: Any) -> Any:
            pointers, mask = np.broadcast_arrays(args[pointers_at].data, args[mask_at].data)
            used = pointers[mask.astype(bool)]
            if used.size and not is_within(int(used.min()), int(used.max())):  # noqa: SIM102
                # Only a table's addresses let one access span several tensors.
                if not (has_tables and all(is_within(address, address) for address in used.tolist())):
                    raise KernelError(f"program {builder.grid_idx} {verb} outside its tensors")
            return original(*map(_writable, args), **kwargs)

        setattr(builder, method, guarded)

    guard("create_masked_load", "reads", 0, 1)
    guard("create_masked_store", "writes", 0, 2)
    guard("create_atomic_rmw", "writes", 1, 3)
