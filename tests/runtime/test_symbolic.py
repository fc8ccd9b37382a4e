"""A traced function gives what the function itself would, or nothing."""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from operator import itemgetter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernport.launch.codegen import unrolled
from kernport.symbolic.numbers import Symbol, guarded
from kernport.symbolic.rebuilding import rebuild
from kernport.symbolic.tensors import SymbolicTensor
from kernport.symbolic.trace import Untraceable, tracing


def traced(function, value):
    with tracing() as trace:
        result = function(Symbol(trace, "n", value))
        trace.emit(f"return {rebuild(trace, result, function(value), (int, float, str, type(None)))}")
    return unrolled("def unrolled(n):\n    " + "\n    ".join(trace.body()), **trace.constants)


def tiles(n):
    block = min(1 << (n - 1).bit_length(), 256)
    return -(-n // block), max(n % 7, 3) * 0.5, guarded(math.gcd)(8, 6 * n), abs(5 - n) << 1, divmod(n, 3)


@given(st.integers(1, 2000), st.integers(1, 2000))
def test_other_value_gives_the_functions_result_or_fails_a_guard(first, second):
    template = traced(tiles, first)
    assert template(first) == tiles(first)
    assert template(second) in (None, tiles(second))


NUMBERS = st.integers(-40, 40)
OPERATORS = "+", "-", "*", "//", "%", "&", "<", "<=", "==", "!=", ">", ">="
EXPRESSIONS = st.recursive(
    st.just("n") | st.integers(-9, 9).map("({})".format),
    lambda inner: (
        st.tuples(inner, st.sampled_from(OPERATORS), inner).map(lambda parts: f"({' '.join(parts)})")
        | st.tuples(st.sampled_from(["-{}", "abs({})", "({}).bit_length()", "bool({})"]), inner).map(
            lambda parts: parts[0].format(parts[1])
        )
    ),
    max_leaves=8,
)


@settings(max_examples=1500)
@given(EXPRESSIONS, NUMBERS)
def test_folded_guards_admit_no_value_that_takes_another_path(expression, first):
    function = eval(f"lambda n: ({expression},)")
    with suppress(ZeroDivisionError):
        template = traced(function, first)
        assert template(first) == function(first)
        for other in range(-45, 46):
            with suppress(ZeroDivisionError):
                assert template(other) in (None, function(other))


def test_value_on_the_same_path_passes_the_guards():
    assert traced(tiles, 600)(600 + 4 * 7) == tiles(628)


@pytest.mark.parametrize(
    "read", [float, int, str, "{}".format, math.sqrt, partial(math.gcd, 8), lambda n: len(range(n))]
)
def test_c_code_that_reads_a_symbol_pins_it(read):
    template = traced(lambda n: (read(n),), 12)
    assert (template(12), template(20)) == ((read(12),), None)


def test_pinned_nan_admits_no_number():
    assert traced(lambda x: (float(x),), math.nan)(1.0) is None


def test_symbol_never_enters_a_cache():
    double = cache(lambda n: 2 * n)
    with pytest.raises(Untraceable):
        traced(double, 3)
    assert double.cache_info().currsize == 0


@dataclass(frozen=True)
class Chunk:
    rows: int

    def twice(self):
        return 2 * self.rows


def test_closures_records_and_containers_are_built_around_the_new_value():
    def prepare(n):
        steps, named = [Chunk(n // 2).twice, partial(max, n, 5)], {"rows": n}

        def run(depth=2, extra=n + 1):
            return run(depth - 1) if depth else ([step() for step in steps], named, extra)

        return run

    assert traced(prepare, 10)(41)() == prepare(41)() == ([40, 41], {"rows": 41}, 42)


def test_symbol_inside_a_c_object_is_replaced_or_ends_the_trace():
    assert traced(lambda n: itemgetter(slice(1, n), n), 2)(3)("abcd") == ("bc", "d")
    with pytest.raises(Untraceable):
        traced(lambda n: {"rows": n}.get, 2)


def test_state_that_a_runner_keeps_is_its_own():
    def prepare(n):
        scratch, calls = {}, 0

        def run():
            nonlocal calls
            calls += 1
            return len(scratch.setdefault("buffer", torch.empty(n))), calls

        return run

    template = traced(prepare, 10)
    assert [template(n)() for n in (10, 20, 30)] == [(10, 1), (20, 1), (30, 1)]


def test_object_that_was_there_before_is_shared_and_a_new_one_ends_the_trace():
    log = []
    traced(lambda n: lambda: log.append(n), 1)(2)()
    assert log == [2]
    with pytest.raises(Untraceable, match="holds a Tensor"):
        traced(lambda n: torch.zeros(4), 1)


@given(
    st.lists(st.tuples(st.integers(0, 3), st.sampled_from([0, 1, 2, 3, 4, 6, 12])), max_size=4),
    st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_stand_in_is_contiguous_where_the_tensor_is(dims, memory_format):
    shape, strides = tuple(size for size, _ in dims), tuple(stride for _, stride in dims)
    dense = torch.empty(shape, memory_format=memory_format if len(shape) == 4 else None)
    for tensor in torch.empty_strided(shape, strides), dense:
        stand_in = SymbolicTensor(tensor, shape, tensor.stride())
        assert stand_in.is_contiguous(memory_format) == tensor.is_contiguous(memory_format=memory_format)


@pytest.mark.parametrize("use", [torch.sum, lambda x: x.t(), lambda x: x.requires_grad])
def test_stand_in_answers_nothing_that_calls_could_differ_in(use):
    with pytest.raises(Untraceable):
        use(SymbolicTensor(torch.zeros(2, 2), (2, 2), (2, 1)))
