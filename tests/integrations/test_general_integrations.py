"""The general ops under `enable()`, `torch.compile` and autocast."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

import kernport
from bare_calls import ran
from fakes import run_python
from general_calls import CALLS, SIZED_BY_VALUES, TORCH, TRACEABLE, arguments, with_gradient
from kernport.backends.scope import current_token
from kernport.testing import observe

NOT_INTERCEPTED = {
    *("adaptive_avg_pool2d", "add", "avg_pool2d", "cat", "cumprod", "cumsum", "embedding", "flip"),
    *("grouped_mm", "histc", "max_pool2d", "moe_sum", "pad", "scatter_add", "sort", "topk", "where"),
    "total_norm",
}


@pytest.mark.parametrize("op", sorted(CALLS.keys() - NOT_INTERCEPTED))
def test_enable_sends_unchanged_torch_code_to_the_kernel(device, op):
    call, inputs = partial(CALLS[op], TORCH), arguments(device)
    expected = with_gradient(call, *inputs)
    with kernport.enable(op), observe() as plans:
        actual = with_gradient(call, *inputs)
    assert op in ran(plans)
    assert_close(actual, expected)


@pytest.mark.quick
@pytest.mark.skipif(torch.__version__ < "2.9", reason="enable() needs torch 2.9")
def test_enable_of_everything_keeps_every_result(device):
    inputs = arguments(device)
    expected = {op: with_gradient(partial(call, TORCH), *inputs) for op, call in CALLS.items()}
    with kernport.enable():
        actual = {op: with_gradient(partial(call, TORCH), *inputs) for op, call in CALLS.items()}
    assert_close(actual, expected)


def test_enable_gives_torch_randperm_the_kernels_order(device):
    def generator():
        return torch.Generator(device).manual_seed(3)

    expected = kernport.ops.randperm(50, generator=generator(), device=device)
    with kernport.enable("randperm"):
        assert torch.equal(torch.randperm(50, generator=generator(), device=device), expected)
        torch.manual_seed(3)
        assert torch.equal(torch.randperm(50, device=device), expected)


def test_enable_serves_calls_of_any_size_where_aten_has_no_kernel():
    x = torch.ones(2, 3, dtype=torch.bfloat16)
    with kernport.simulate("mlu590"), kernport.enable("mm"):
        assert_close(torch.mm(x, x.t(), torch.float32), torch.full((2, 2), 3.0))
        with pytest.raises(NotImplementedError, match="neither ATen nor Kernport"):
            torch.mm(x.double(), x.double().t(), torch.float64)


def test_enable_weighs_a_selection_by_its_result():
    table, index = torch.randn(4_000_000, 8), torch.tensor([1, 2])
    with kernport.simulate("mlu590"), kernport.enable(), observe() as plans:
        table.index_select(0, index), table[index]
    assert plans == []


@pytest.mark.quick
@pytest.mark.slow
def test_one_compiled_graph_holds_every_op_and_its_gradient(device):
    def everything(ops, x, index):
        return torch.cat([CALLS[op](ops, x, index).flatten().float() for op in TRACEABLE])

    compiled = torch.compile(
        partial(everything, kernport.ops), backend="aot_eager", fullgraph=True, dynamic=True
    )
    with observe() as plans:
        for rows in 5, 6:
            inputs = arguments(device, rows)
            assert_close(with_gradient(compiled, *inputs), with_gradient(partial(everything, TORCH), *inputs))
    assert ran(plans) >= set(TRACEABLE)


def test_compiled_randperm_draws_anew_on_each_call(plans, device):
    compiled = torch.compile(
        lambda: kernport.ops.randperm(40, device=device), backend="aot_eager", fullgraph=True
    )
    first, second = compiled().tolist(), compiled().tolist()
    assert first != second
    assert sorted(first) == list(range(40))
    assert ran(plans) == {"randperm"}


@pytest.mark.parametrize(
    "op", ["max", "var_mean", "vector_norm", "vstack", "masked_fill", "mm", "weight_norm"]
)
def test_registered_op_passes_opcheck(device, op):
    spec = kernport.get_op(op).spec
    tensors, options = spec.arguments(*spec.example(arguments(device)[0].t(), -1))
    given = [list(tensors)] if op == "vstack" else tensors
    results = torch.library.opcheck(getattr(torch.ops.kernport, op), (*given, *options, current_token()))
    assert list(results.values()) == ["SUCCESS"] * 4


@pytest.mark.parametrize("op", SIZED_BY_VALUES)
def test_result_sized_by_values_compiles_as_pytorchs_op(op):
    inputs = arguments("cpu")
    with kernport.simulate("h100"):
        compiled = torch.compile(partial(CALLS[op], kernport.ops), backend="eager", fullgraph=True)
        assert_close(compiled(*inputs), CALLS[op](TORCH, *inputs))


@pytest.mark.quick
@pytest.mark.parametrize(
    "op", ["sum", "mean", "prod", "vector_norm", "var_mean", "kron", "vstack", "addmm", "bmm", "mv", "conv2d"]
)
def test_autocast_gives_pytorchs_dtype(device, op):
    x, index = arguments(device)
    with torch.autocast(device.type, torch.bfloat16):
        assert (
            CALLS[op](kernport.ops, x.bfloat16(), index).dtype == CALLS[op](TORCH, x.bfloat16(), index).dtype
        )


@pytest.mark.slow
def test_op_that_is_first_named_inside_a_compiled_function_loads():
    source = """
        import torch, kernport
        with kernport.simulate("h100"), kernport.strict():
            compiled = torch.compile(lambda x: kernport.ops.sum(x), backend="eager", fullgraph=True)
            print(compiled(torch.ones(3)).item())
    """
    assert run_python(source) == "3.0"


@pytest.mark.slow
def test_exported_program_loads_in_a_new_process_once_the_ops_are_listed(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x):
            return kernport.ops.sum(x, 1)

    # The graph keeps these settings, so it runs a kernel or raises.
    with kernport.simulate("h100"), kernport.strict():
        torch.export.save(torch.export.export(Model(), (torch.ones(2, 3),)), tmp_path / "sum.pt2")
    source = """
        import os, torch, kernport
        kernport.list_ops()
        program = torch.export.load(os.environ["PROGRAM"]).module()
        print(program(torch.arange(6.0).view(2, 3)).tolist())
    """
    assert run_python(source, PROGRAM=str(tmp_path / "sum.pt2")) == "[3.0, 12.0]"
