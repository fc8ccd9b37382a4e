"""`kernport.optim.AdamW` in place of `torch.optim.AdamW`."""

import copy
import io
import math
import pickle
import weakref

import pytest
import torch
from torch.distributed.fsdp._common_utils import _set_fsdp_flattened
from torch.optim.lr_scheduler import OneCycleLR
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import kernport
from kernport.dispatch import execution
from kernport.optim import AdamW
from kernport.testing import observe
from optimizers import OPTIONS, SHAPES, assert_same, give_gradients, kernels_run, parameters, params_of, step


def pair(device, shapes=SHAPES, dtype=torch.float32, max_grad_norm=None, **options):
    return (
        AdamW(parameters(device, shapes, dtype), **OPTIONS | options, max_grad_norm=max_grad_norm),
        torch.optim.AdamW(parameters(device, shapes, dtype), **OPTIONS | options),
    )


@pytest.fixture
def planned(monkeypatch):
    """The ops for which selection has run."""
    ops, select = [], execution.select
    monkeypatch.setattr(
        execution, "select", lambda spec, *a, **k: ops.append(spec.name) or select(spec, *a, **k)
    )
    return ops


@pytest.mark.quick
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"amsgrad": True, "maximize": True, "betas": (0.0, 0.5), "eps": 0.1, "foreach": True},
        {"lr": torch.tensor(0.05), "betas": (torch.tensor(0.8), torch.tensor(0.9)), "foreach": False},
    ],
    ids=["defaults", "flags", "tensors"],
)
def test_steps_follow_pytorchs(plans, device, options):
    ours, theirs = pair(device, **options)
    for seed in range(3):
        step(ours, theirs, seed=seed)
    assert_same(ours, theirs)
    assert kernels_run(plans) == ["fused_adamw"] * 3


@pytest.mark.parametrize("limit", [0.5, math.inf])
def test_clipping_spans_the_groups_and_leaves_the_gradients(plans, device, limit):
    ours, theirs = pair(device, max_grad_norm=limit, eps=0.1)
    for optimizer in ours, theirs:
        optimizer.add_param_group({"params": parameters(device, [(5,)], seed=1), "lr": 0.3, "amsgrad": True})
    for seed in range(2):
        norm = step(ours, theirs, seed=seed, clip=limit)
    assert_same(ours, theirs)
    assert_close(ours.grad_norm, norm)
    assert_close(torch.nn.utils.get_total_norm([param.grad for param in params_of(ours)]), norm)
    assert kernels_run(plans) == ["total_norm", "fused_adamw", "fused_adamw"] * 2


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_norm_that_is_not_finite_spreads_as_under_clip_grad_norm(device, value):
    ours, theirs = pair(device, max_grad_norm=1.0)
    for optimizer in ours, theirs:
        give_gradients(optimizer, 0)
        params_of(optimizer)[0].grad[1, 2] = value
    norm = torch.nn.utils.clip_grad_norm_(params_of(theirs), 1.0)
    ours.step(), theirs.step()
    assert_same(ours, theirs)
    assert_close(ours.grad_norm, norm, equal_nan=True)


def test_each_parameter_counts_its_own_steps(device):
    ours, theirs = pair(device, [(4,), (0, 2), (), (3,)])
    for seed, without in enumerate([(0, 3), (3,), (0, 1, 2, 3), (2, 3)]):
        step(ours, theirs, seed=seed, without=without)
    assert_same(ours, theirs)
    assert [float(state["step"]) for state in ours.state.values()] == [3, 2, 2]


@pytest.mark.parametrize(("chip", "launches"), [("mi300x", [2, 2]), ("ascend910b", [6, 7])])
def test_many_parameters_share_launches(chip, launches):
    ours, theirs = pair("cpu", [(1 + at % 11,) for at in range(18)] + [(5000,)], max_grad_norm=1.0, eps=0.1)
    with kernport.simulate(chip), observe() as plans:
        step(ours, theirs, clip=1.0)
    assert_same(ours, theirs)
    assert [len(plan.grids) for plan in plans] == launches


def test_schedule_of_rates_and_betas_needs_no_new_plan(plans, device, planned):
    ours, theirs = pair(device, [(5,)])
    schedulers = [OneCycleLR(optimizer, 0.3, 10) for optimizer in (ours, theirs)]
    for seed in range(4):
        step(ours, theirs, seed=seed)
        for scheduler in schedulers:
            scheduler.step()
    assert_same(ours, theirs)
    assert (planned, len(set(map(id, plans)))) == (["fused_adamw"], 1)


def test_few_plans_serve_gradients_that_come_and_go(planned):
    ours, theirs = pair("cpu", [(2,), (3,)] * 4, max_grad_norm=1.0, eps=0.1)
    for seed in range(60):
        if seed == 30:
            planned.clear()
        step(ours, theirs, seed=seed, without=[at for at in range(8) if 37 * seed >> at & 1], clip=1.0)
    assert_same(ours, theirs)
    assert len(planned) < 4


def test_any_layout_and_dtype_in_one_group(plans, device):
    def optimizer(kind, **options):
        image, wide, shifted, plain = (
            x.detach() for x in parameters(device, [(2, 3, 2, 2), (3, 8), (9,), (4,)])
        )
        params = [image.contiguous(memory_format=torch.channels_last), wide[:, ::2], shifted[1:], plain]
        params += parameters(device, [(3,)], torch.complex64) + parameters(device, [(3,)], torch.float64)
        return kind([param.requires_grad_() for param in params], **OPTIONS, eps=0.1, **options), wide

    (ours, wide), (theirs, expected) = optimizer(AdamW, max_grad_norm=1.0), optimizer(torch.optim.AdamW)
    with kernport.strict(False):  # float64 has no kernel
        for seed in range(2):
            step(ours, theirs, seed=seed, clip=1.0)
    assert_same(ours, theirs)
    assert_close(wide, expected)
    assert kernels_run(plans).count("fused_adamw") == 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_rounds_once_as_pytorchs_fused_step(device, dtype):
    ours, theirs = pair(device, dtype=dtype, fused=True)
    for seed in range(2):
        step(ours, theirs, seed=seed)
    assert_same(ours, theirs)


def unaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor.detach())


def column_major(tensor):
    return tensor.detach().t().contiguous().t()


@pytest.mark.parametrize("change", [torch.Tensor.clone, unaligned, column_major])
def test_warm_step_notices_tensors_that_have_moved(plans, device, change):
    ours, theirs = pair(device, [(4, 8)])
    (param,) = params_of(ours)
    for seed in range(2):
        step(ours, theirs, seed=seed)
    for tensor in param.grad, ours.state[param]["exp_avg"], param:
        tensor.data = change(tensor.data)
        ours.step(), theirs.step()
    assert_same(ours, theirs)
    assert kernels_run(plans) == ["fused_adamw"] * 5


def test_warm_step_follows_the_scope_and_keeps_no_tensor_alive(plans, device):
    ours, theirs = pair(device, [(5,)])
    step(ours, ours, theirs, theirs, theirs)
    with kernport.strict(False), kernport.use_backend("reference"):
        step(ours)
    assert_same(ours, theirs)
    assert [bool(plan.kernel) for plan in plans] == [True, True, False]
    (param,) = params_of(ours)
    references = weakref.ref(param.grad), weakref.ref(ours.state[param].pop("exp_avg"))
    ours.zero_grad()
    assert [reference() for reference in references] == [None, None]


def test_cpu_parameters_need_no_backend():
    ours, theirs = pair("cpu", dtype=torch.float64, max_grad_norm=1.0, amsgrad=True)
    with observe() as plans:
        for seed in range(3):
            step(ours, theirs, seed=seed, clip=1.0)
    assert_same(ours, theirs, rtol=1e-12, atol=1e-14)
    assert (len(plans), kernels_run(plans)) == (6, [])


def saved(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("fused", [None, True])
def test_training_goes_on_from_each_others_state_dict(device, fused):
    ours, theirs = pair(device, amsgrad=True, fused=fused, max_grad_norm=1.0, eps=0.1)
    step(ours, theirs, clip=1.0)
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]
    assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])
    ours_again = AdamW(copy.deepcopy(params_of(theirs)), max_grad_norm=1.0)
    theirs_again = torch.optim.AdamW(copy.deepcopy(params_of(ours)), fused=not fused)
    ours_again.load_state_dict(saved(theirs))
    theirs_again.load_state_dict(saved(ours))
    step(theirs, ours_again, theirs_again, seed=1, clip=1.0)
    assert_same(ours_again, theirs)
    assert_same(theirs_again, theirs)


def test_loaded_state_takes_its_parameters_layout(plans, device):
    ours, theirs = pair(device, [(3, 7)])
    step(theirs)
    (param,) = params_of(ours)
    param.data = column_major(params_of(theirs)[0])
    ours.load_state_dict(saved(theirs))
    step(ours, theirs, seed=1)
    assert_same(ours, theirs)
    assert list(plans[0].launch.scalars["copies"]) == ["grad0"]


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"]
)
def test_copy_keeps_the_state_and_the_clipping(device, clone):
    ours, theirs = pair(device, [(5,)], max_grad_norm=0.5, eps=0.1)
    step(ours, theirs, clip=0.5)
    step(other := clone(ours), theirs, seed=1, clip=0.5)
    assert_same(other, theirs)
    assert [float(state["step"]) for state in ours.state.values()] == [1]


@pytest.mark.parametrize("limit", [None, 0.5])
@pytest.mark.parametrize("unscales_first", [False, True])
def test_grad_scaler_unscales_and_skips(plans, device, limit, unscales_first):
    ours, theirs = pair(device, [(9,)], max_grad_norm=limit, eps=0.1)
    for optimizer in ours, theirs:
        # Squares of gradients at this scale overflow.
        scaler, (param,) = torch.amp.GradScaler(device.type, 2.0**70), params_of(optimizer)
        for factor in 1.0, math.inf, 2.0:
            optimizer.zero_grad()
            scaler.scale(factor * param.square().sum()).backward()
            if unscales_first or optimizer is theirs:
                scaler.unscale_(optimizer)
            if limit and optimizer is theirs:
                norm = torch.nn.utils.clip_grad_norm_(param, limit)
            scaler.step(optimizer)
            scaler.update()
        assert (scaler.get_scale(), float(optimizer.state[param]["step"])) == (2.0**69, 2)
    assert_same(ours, theirs)
    assert_close(ours.grad_norm if limit else params_of(ours)[0].grad, norm if limit else param.grad)
    assert kernels_run(plans).count("fused_adamw") == 3


def test_closure_and_hooks_run_once_in_order(device):
    ours, theirs = pair(device, [(5,)])
    events = []
    ours.register_step_pre_hook(lambda *_: events.append("before"))
    ours.register_step_post_hook(lambda *_: events.append("after"))

    def closure(optimizer):
        events.append("closure")
        (loss := params_of(optimizer)[0].square().sum()).backward()
        return loss

    with torch.no_grad():
        assert_close(ours.step(lambda: closure(ours)), theirs.step(lambda: closure(theirs)))
    assert events == ["before", "closure", "after", "closure"]
    assert_same(ours, theirs)


def test_backward_through_a_stepped_parameter_raises(device):
    ours, _ = pair(device, [(5,)])
    for _ in range(2):  # the second is a warm call
        loss = params_of(ours)[0].square().sum()
        step(ours)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_step_inside_a_compiled_function_runs_the_kernel_and_under_a_mode_the_reference(plans, device):
    ours, theirs = pair(device, [(5,)])
    give_gradients(ours, 0)
    torch.compile(lambda: ours.step(), backend="eager")()
    with FlopCounterMode(display=False), kernport.strict(False):
        step(ours)
    step(theirs, theirs)
    assert_same(ours, theirs)
    assert kernels_run(plans) == ["fused_adamw"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: AdamW([x], differentiable=True), "differentiable=True needs torch.optim"),
        (lambda x: AdamW([x], max_grad_norm=0), "must be positive, or None"),
        (lambda x: AdamW([x], max_grad_norm=math.nan), "must be positive, or None"),
        (lambda x: AdamW([{"params": [x], "max_grad_norm": 1}]), "for all groups together"),
        (lambda x: AdamW([x, x]), "a parameter twice"),
        (lambda x: AdamW([x], lr=-1), "Invalid learning rate"),
    ],
)
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_bad_arguments_are_refused_with_their_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make(torch.ones(2, requires_grad=True))


def test_clipping_refuses_the_first_fsdps_shards_whose_norm_would_be_local():
    ours, _ = pair("cpu", max_grad_norm=1.0)
    _set_fsdp_flattened(params_of(ours)[0])
    with pytest.raises(RuntimeError, match="other ranks' gradients"):
        step(ours)


def test_sparse_gradient_and_state_of_another_shape_change_nothing(device):
    ours, theirs = pair(device)
    step(ours, theirs)
    last = params_of(ours)[-1]
    dense, last.grad = last.grad, last.grad.to_sparse()
    with pytest.raises(RuntimeError, match="sparse gradients"):
        ours.step()
    last.grad, state = dense, ours.state[last]
    ours.state[last] = state | {"exp_avg": state["exp_avg"][:3]}
    with pytest.raises(RuntimeError, match=r"one shape, but got \[16\] and \[16\] and \[3\]"):
        ours.step()
    ours.state[last] = state
    assert_same(ours, theirs)


@pytest.mark.slow
def test_device_with_no_operator_library(served):
    ours, theirs = AdamW(parameters(served), **OPTIONS, max_grad_norm=1.0), pair("cpu")[1]
    with observe() as plans:
        for seed, lr in enumerate([0.1, 0.1, 0.3]):
            ours.param_groups[0]["lr"] = theirs.param_groups[0]["lr"] = lr
            step(ours, theirs, seed=seed, clip=1.0)
    assert_same(ours, theirs)
    assert kernels_run(plans)[-5:] == ["total_norm", "fused_adamw", "total_norm", "fill", "fused_adamw"]


@pytest.mark.slow
@pytest.mark.xdist_group("trainers")
def test_trainer_trains_and_resumes_as_with_its_own_clipping(plans, device, tmp_path):
    from tiny_models import batch, tiny, transformers

    def trained(name, trainers_limit, kind, resumes=None, **options):
        arguments = transformers.TrainingArguments(
            tmp_path / name, max_steps=3, save_steps=2, per_device_train_batch_size=1, weight_decay=0.1,
            max_grad_norm=trainers_limit, use_cpu=device.type == "cpu", report_to=[], disable_tqdm=True,
        )  # fmt: skip
        rows = [{key: row[0] for key, row in batch(seed=seed).items()} for seed in range(3)]
        optimizer = kind, {"lr": 0.1, "eps": 0.01, **options}
        model = tiny("qwen3", device)
        transformers.Trainer(model, arguments, train_dataset=rows, optimizer_cls_and_kwargs=optimizer).train(
            resumes
        )
        return model.state_dict()

    expected = trained("stock", 0.3, torch.optim.AdamW)
    assert_close(trained("ours", 0, AdamW, max_grad_norm=0.3), expected)
    assert_close(trained("resumed", 0, AdamW, tmp_path / "stock/checkpoint-2", max_grad_norm=0.3), expected)
    assert kernels_run(plans) == ["total_norm", "fused_adamw", "fused_adamw"] * 4
