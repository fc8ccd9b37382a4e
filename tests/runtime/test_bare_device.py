import copy
import io
import subprocess
import sys
import textwrap
import threading
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import kernport
from kernport import ops
from kernport.backends.device_runtime import runtime_of
from kernport.testing import bare_device, observe

pytestmark = pytest.mark.quick


def fail(*_):
    raise ValueError("on purpose")


def test_nothing_computes(bare):
    x = torch.ones(4).to(bare)
    for compute in (lambda: x + x, x.sum, x.zero_):
        with pytest.raises(NotImplementedError, match="bare"):
            compute()


@pytest.mark.parametrize(
    "copy",
    [
        lambda x: x.t().contiguous(),
        lambda x: x[:, ::2].cpu(),
        lambda x: x.half(),
        lambda x: x.to("cpu", torch.float64),
        lambda x: x.copy_(x[0, 0]),
    ],
    ids=["transposed", "sliced", "cast", "cast to the host", "broadcast"],
)
def test_only_contiguous_bytes_of_one_dtype_are_copied(bare, copy):
    with pytest.raises(NotImplementedError, match="only contiguous bytes of one dtype"):
        copy(torch.ones(4, 6).to(bare))


def test_views_share_memory_and_one_element_can_be_read(bare):
    x = torch.arange(12.0).to(bare)
    x.view(3, 4)[1].copy_(torch.zeros(4))
    assert x.cpu().tolist() == [0, 1, 2, 3, 0, 0, 0, 0, 8, 9, 10, 11]
    assert x.unfold(0, 2, 2).t()[1, 4].item() == 9


def test_fresh_memory_is_poisoned(bare):
    assert torch.empty(5, device=bare).cpu().isnan().all()
    assert torch.empty_strided((2, 2), (1, 3), dtype=torch.int64, device=bare)[1, 1].item() == 113


def test_memory_is_freed_with_the_last_view(bare):
    x = torch.empty(5, device=bare)
    memory, view = weakref.ref(x.untyped_storage().owner), x[1:]
    del x
    assert memory() is not None
    del view
    assert memory() is None


def test_resizing_keeps_the_data_and_the_views(bare):
    x = torch.arange(4.0).to(bare)
    view = x[2:]
    grown = x.resize_(2, 4).cpu()
    assert grown[0].tolist() == [0, 1, 2, 3]
    assert grown[1].isnan().all()
    if hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        x.untyped_storage().resize_(4096)
        assert view.data_ptr() == x.data_ptr() + 8
    assert view.cpu().tolist() == [2, 3]


def test_a_model_moves_with_its_ties_and_can_be_copied_and_saved(bare):
    model = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Linear(2, 3))
    weight = model[1].weight = model[0].weight
    values, file = weight.detach().clone(), io.BytesIO()
    torch.save(copy.deepcopy(model.to(bare)).state_dict(), file)
    assert model[0].weight is model[1].weight is weight
    loaded = torch.load(io.BytesIO(file.getvalue()))["1.weight"]
    assert loaded.device == weight.device == bare
    assert torch.equal(loaded.cpu(), values)


def test_the_random_state_is_the_cpus(bare):
    torch.manual_seed(3)
    with torch.random.fork_rng(device_type=bare.type):
        first = torch.rand(3)
    assert torch.equal(torch.rand(3), first)


def test_the_known_devices_plugin_owns_it_until_another_is_named(bare):
    x = torch.randn(3, 40)
    for name, backend in (("mlu590", "mlu"), ("h100", "cuda")):
        assert bare_device(name) == bare
        with observe() as plans, kernport.strict():
            result = ops.softmax(x.to(bare), -1)
        torch.testing.assert_close(result.cpu(), x.softmax(-1))
        assert [(plan.backend, plan.launch.profile.name, plan.simulated) for plan in plans] == [
            (backend, name, True)
        ]
        assert (runtime_of(bare).has_operator_library, runtime_of(bare).dispatch_key) == (
            False,
            "PrivateUse1",
        )


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}], ids=["foreach", "fused"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_and_the_optimizers_accept_it(bare, dtype, options):
    def step(model, x):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, **options)
        with torch.autocast(x.device.type, dtype):
            y = model(x)
        y.sum().backward()
        optimizer.step()
        return y.cpu(), model.weight.cpu()

    model, x = torch.nn.Linear(8, 4), torch.rand(3, 8)
    expected = step(copy.deepcopy(model), x)
    with kernport.enable():
        torch.testing.assert_close(step(model.to(bare), x.to(bare)), expected)


def test_a_checkpoint_draws_the_same_dropout_again(bare):
    x = torch.ones(64).to(bare).requires_grad_()
    with kernport.enable():
        y = checkpoint(torch.nn.functional.dropout, x, use_reentrant=True)
        y.sum().backward()
    assert set(y.cpu().tolist()) == {0, 2}
    assert torch.equal(x.grad.cpu(), y.cpu())


def test_bad_names_are_refused(bare):
    with pytest.raises(kernport.KernportError, match="mlu590"):
        bare_device("mlu591")
    with pytest.raises(kernport.KernportError, match="named 'bare' for the rest of this process"):
        bare_device("h100", device_type="acme")


def test_the_backward_has_a_thread_of_its_own(bare):
    x, threads = torch.ones(2).to(bare).requires_grad_(), []
    x.register_hook(lambda _: threads.append(threading.current_thread()))
    x.view(-1).backward(x.detach())
    assert len(threads) == 1
    assert threads[0] is not threading.current_thread()


@pytest.mark.parametrize("reentrant", [False, True])
def test_an_error_in_a_recomputation_reaches_the_caller(bare, reentrant):
    x, steps = torch.ones(2, 8).to(bare).requires_grad_(), iter([ops.softmax, fail])
    with kernport.strict():
        y = checkpoint(lambda x: next(steps)(x, -1), x, use_reentrant=reentrant)
    with pytest.raises(ValueError, match="on purpose"):
        y.backward(x.detach())


def test_an_error_in_a_hook_reaches_the_caller(bare):
    x = torch.ones(2).to(bare).requires_grad_()
    x.register_hook(fail)
    with pytest.raises(ValueError, match="on purpose"):
        x.view(-1).backward(x.detach())


def _run(source):
    head = "import torch\nfrom kernport.testing import bare_device\n"
    return subprocess.run(
        [sys.executable, "-c", head + textwrap.dedent(source)], capture_output=True, text=True
    )


@pytest.mark.skipif(not hasattr(torch._C, "_acc"), reason="this torch has no devices written in Python")
class TestInANewProcess:
    def test_it_may_come_after_a_backward_on_the_cpu(self):
        result = _run("""
            torch.ones(2, requires_grad=True).sum().backward()
            x = torch.arange(2.0).to(bare_device("h100", device_type="acme")).requires_grad_()
            x.view(-1).backward(x.detach())
            print(x.grad.device, x.grad.cpu().tolist())
        """)
        assert (result.returncode, result.stdout) == (0, "acme:0 [0.0, 1.0]\n"), result.stderr

    def test_another_backend_in_the_slot_is_named(self):
        result = _run("torch.utils.rename_privateuse1_backend('npu'); bare_device('h100')")
        assert "one PrivateUse1 device type a process, and 'npu' has taken it" in result.stderr


def test_an_old_torch_is_refused(monkeypatch):
    monkeypatch.delattr(torch._C, "_acc", raising=False)
    with pytest.raises(kernport.KernportError, match=r"needs torch 2\.10 or later"):
        bare_device("h100")
