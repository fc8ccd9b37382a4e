"""`kernport.portable` on a user's own kernels."""

import gc
import sys
import weakref

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close

import kernport
from fakes import KNOWS_A_CHIP, hook
from kernport import Config
from kernport.testing import observe

CHIPS = ["h100", "mi300x", "mlu590", "ascend910b"]


@triton.jit
def _scale(
    count, x_ptr, factor, y_ptr, bias_ptr=None, NEGATES: tl.constexpr = False, BLOCK: tl.constexpr = 64
):
    for block in range(tl.program_id(0), tl.cdiv(count, BLOCK), tl.num_programs(0)):
        at = block * BLOCK + tl.arange(0, BLOCK)
        y = tl.load(x_ptr + at, at < count) * factor
        if bias_ptr is not None:
            y += tl.load(bias_ptr + at, at < count)
        tl.store(y_ptr + at, -y if NEGATES else y, at < count)


@triton.jit
def _product(a_ptr, b_ptr, c_ptr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    m, n, k = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    a, b = tl.load(a_ptr + m[:, None] * BLOCK_K + k), tl.load(b_ptr + k[:, None] * BLOCK_N + n)
    tl.store(c_ptr + m[:, None] * BLOCK_N + n, tl.dot(a, b))


fixed = kernport.portable(_scale)
chosen = kernport.portable(axes={"BLOCK": "count"})(_scale)
looping = kernport.portable(axes={"BLOCK": "count"}, loops=True)(_scale)


def blocks(meta):
    return (triton.cdiv(meta["count"], meta["BLOCK"]),)


def doubled(kernel, x, grid=blocks, **keywords):
    y = torch.empty_like(x)
    plan = kernel[grid](len(x), x, 2.0, y, **keywords)
    assert torch.equal(y, 2 * x)
    return plan


@pytest.mark.parametrize(("chip", "warps"), [("h100", 32), ("mi300x", 16), ("mlu590", 4)])
def test_warp_count_that_suits_one_vendor_is_made_legal_for_each(chip, warps):
    with kernport.simulate(chip):
        assert doubled(fixed, torch.randn(100), BLOCK=1024, num_warps=32).config.num_warps == warps


@pytest.mark.parametrize(("chip", "warps"), [("h100", 8), ("mi300x", 4), ("mlu590", 1), ("ascend910b", 1)])
def test_bare_decorator_gives_the_vendors_warp_count(chip, warps):
    with kernport.simulate(chip):
        assert doubled(fixed, torch.randn(5000), BLOCK=4096).config.num_warps == warps


def test_scratchpad_gets_the_largest_tile_that_leaves_no_core_idle_and_fits():
    with kernport.simulate("mlu590", cores=4):
        tiles = [doubled(looping, torch.randn(count)).config.meta["BLOCK"] for count in (4096, 2**20)]
    assert tiles == [1024, 32768]


def test_configs_are_pruned_and_lose_the_options_that_the_device_lacks():
    configs = [
        Config(meta={"BLOCK": size}, options={"waves_per_eu": 2, "maxnreg": 64}) for size in (2**20, 512)
    ]
    kernel = kernport.portable(configs=configs)(_scale)
    found = []
    for chip in "h100", "mi300x":
        with kernport.simulate(chip):
            found.append(doubled(kernel, torch.randn(600)).config)
    assert [(config.meta, config.options) for config in found] == [
        ({"BLOCK": 512}, {"maxnreg": 64}),
        ({"BLOCK": 512}, {"waves_per_eu": 2}),
    ]


def test_plugins_table_can_name_the_kernel(install):
    install(
        "tuned", hook("tuning_table(profile)", "{'_scale': [Config(meta={'BLOCK': 32})]}"), extends="cuda"
    )
    with kernport.simulate("h100"):
        assert doubled(chosen, torch.randn(100)).config.meta["BLOCK"] == 32


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("'_scale': [Config(meta={'BLOCK': 0})]", "BLOCK must be at least 1, not 0"),
        ("'_scale': [Config(meta={'PROGRAMS_PER_CORE': -1})]", "PROGRAMS_PER_CORE must be at least 0"),
        ("'_scale': [Config(meta={'BLOK': 32})]", "did you mean 'BLOCK'"),
        ("'_scale': [Config(meta={'NEGATES': True})]", "no config key 'NEGATES'"),
        ("'scale': [Config(meta={'BLOCK': 32})]", "did you mean '_scale'"),
    ],
)
def test_wrong_table_for_the_kernel_is_blamed(install, table, cause):
    install("tuned", hook("tuning_table(profile)", f"{{{table}}}"), extends="cuda")
    with kernport.simulate("h100"), pytest.raises(kernport.TableError, match=f"plugin 'tuned'.*{cause}"):
        doubled(looping, torch.randn(100))


def test_option_that_a_pruner_chokes_on_is_blamed_on_the_kernels_configs():
    kernel = kernport.portable(configs=[Config(meta={"BLOCK": 64}, options={"waves_per_eu": "two"})])(_scale)
    with kernport.simulate("mi300x"):
        with pytest.raises(kernport.TableError, match=r"the configs of _scale: .*waves_per_eu=two"):
            doubled(kernel, torch.randn(8))
        assert doubled(fixed, torch.randn(8)).backend == "rocm"


@pytest.mark.parametrize("chip", CHIPS)
def test_fixed_tile_that_cannot_fit_is_refused_by_name(chip):
    with (
        kernport.simulate(chip),
        pytest.raises(kernport.LaunchLimitError, match=f"fit {chip}.*1048576.*axes="),
    ):
        doubled(fixed, torch.randn(8), BLOCK=2**20)


def test_grid_over_the_limit_is_refused_on_every_call_unless_the_kernel_loops():
    x = torch.randn(640)
    with kernport.simulate("h100", max_programs=4):
        doubled(fixed, x, (4,))
        for grid in (5,), (2, 3):
            with pytest.raises(kernport.LaunchLimitError, match="limit of 4 programs"):
                doubled(fixed, x, grid)
        doubled(looping, x, BLOCK=16)


def test_warm_call_asks_no_hook_whatever_its_scalars_and_grid(install, device):
    counting = "\ncalls = []" + hook("num_warps(launch, config)", "calls.append(launch)")
    module = install("counter", counting, extends="cuda")
    x = torch.randn(1000, device=device)
    for count, factor in (999, 2.0), (601, -0.5), (777, 1e-3):
        y = torch.zeros_like(x)
        chosen[lambda meta, count=count: (triton.cdiv(count, meta["BLOCK"]),)](count, x, factor, y_ptr=y)
        assert_close(y, x * factor * (torch.arange(1000, device=device) < count))
    assert len(sys.modules[module].calls) == 1


def test_whatever_triton_specializes_on_gets_a_plan_of_its_own(device):
    """On a GPU, the binary for an aligned pointer, a multiple of 16 or a 1 would be wrong for others."""
    values = torch.randint(-3, 4, (80,), device=device)
    for dtype in torch.float32, torch.int64:
        for start, count, factor in (
            (0, 64, 1),
            (1, 64, 1),
            (0, 50, 1),
            (0, 64, 3),
            (0, 64, 2**33),
            (0, 1, True),
        ):
            x, y = values.to(dtype)[start : start + 64], torch.zeros(64, dtype=dtype, device=device)
            fixed[(1,)](count, x, factor, y)
            assert y.tolist() == [*(x[:count] * factor).tolist(), *[0] * (64 - count)]
    x, y = torch.randn(2, 64, device=device)
    for keywords, expected in ({}, 2 * x), ({"bias_ptr": x}, 3 * x), ({"NEGATES": True}, -2 * x):
        fixed[(1,)](64, x, 2.0, y, **keywords)
        assert_close(y, expected)


def test_cached_plan_keeps_no_tensor_alive(device):
    kernel, x = kernport.portable(axes={"BLOCK": "count"})(_scale), torch.randn(100, device=device)
    alive = weakref.ref(x)
    plan = doubled(kernel, x, lambda meta, held=x: blocks(meta))
    del x
    gc.collect()
    assert (alive(), plan.launch.tile(plan.config)) == (None, (128,))


def test_empty_grid_launches_nothing_and_an_observer_sees_the_plan(device):
    with observe() as plans:
        plan = doubled(chosen, torch.randn(0, device=device))
    assert (plans, plan.backend, plan.kernel) == ([plan], "cuda", "_scale")


def test_matrix_product_names_its_tile(device):
    a, b = torch.randn(2, 32, 32, device=device).half()
    c = torch.empty(32, 32, device=device)
    plan = kernport.portable(tile=["BLOCK_M", "BLOCK_N"])(_product)[(1,)](a, b, c, 32, 32, 32, num_stages=3)
    assert_close(c, a.float() @ b.float(), atol=1e-4, rtol=1e-4)
    assert (plan.launch.kernel.uses_dot, plan.config.num_stages) == (True, 3)


def test_compiled_function_launches_it_between_two_graphs(device):
    def twice_plus_one(x):
        x, y = x.sin(), torch.empty_like(x)
        chosen[blocks](len(x), x, 2.0, y)
        return y + 1

    x = torch.randn(300, device=device)
    assert_close(torch.compile(twice_plus_one, backend="aot_eager")(x), 2 * x.sin() + 1)


def test_config_that_the_compiler_rejects_gives_way_to_the_next(install, monkeypatch):
    def warmup(*, BLOCK, **keywords):
        if BLOCK > 64:
            raise triton.runtime.errors.OutOfResources(BLOCK, 64, "shared memory")

    runtime = "\nclass Unguarded(Runtime):\n    device_guard = lambda self, index: torch.no_grad()"
    matches = hook("match_device(device)", "chip(device_type='cpu')") + hook(
        "runtime(profile)", "Unguarded(profile)"
    )
    install("acme", runtime + matches, priority=1)
    monkeypatch.setattr(_scale, "warmup", warmup)
    kernel = kernport.portable(configs=[Config(meta={"BLOCK": size}) for size in (128, 64)])(_scale)
    plan = kernel[(0,)](8, torch.ones(8), 2.0, torch.ones(8))
    assert (plan.config.meta, len(plan.refusals)) == ({"BLOCK": 64}, 1)


@pytest.mark.filterwarnings("ignore::kernport.PluginWarning")
def test_extension_that_raises_leaves_the_launch_to_its_owner(install):
    install("acme", KNOWS_A_CHIP)
    install("extra", hook("prune_configs(launch, configs)", "1 / 0"), extends="acme")
    with kernport.simulate("chip"):
        assert doubled(chosen, torch.randn(100)).backend == "acme"


@pytest.mark.parametrize(
    ("decorate", "error", "message"),
    [
        (lambda: kernport.portable(_scale.fn), TypeError, "directly above @triton.jit"),
        (lambda: kernport.portable(triton.heuristics({})(_scale)), TypeError, "directly above @triton.jit"),
        (lambda: kernport.portable(_product), ValueError, r"3 parameters named BLOCK\*"),
        (lambda: kernport.portable(axes={"BLOK": "count"})(_scale), ValueError, "did you mean 'BLOCK'"),
        (lambda: kernport.portable(axes={"BLOCK": "cont"})(_scale), ValueError, "did you mean 'count'"),
        (lambda: kernport.portable(configs=[triton.Config({})])(_scale), TypeError, "kernport.Config"),
        (
            lambda: kernport.portable(configs=[Config(num_warps="4")])(_scale),
            ValueError,
            "must be an integer",
        ),
        (lambda: kernport.portable(configs=[Config(num_stages=-1)])(_scale), ValueError, "at least 0"),
        (lambda: kernport.portable(live_tiles=0)(_scale), ValueError, "positive integer"),
    ],
)
def test_wrong_declaration_is_refused_at_once(decorate, error, message):
    with pytest.raises(error, match=message):
        decorate()


X = torch.ones(8)
half_configured = kernport.portable(configs=[Config(meta={"BLOCK": 8}), Config()])(_scale)


@pytest.mark.parametrize(
    ("launch", "error", "message"),
    [
        (lambda: fixed[(1,)](8, X, 2.0), TypeError, r"_scale\(\) got no value for y_ptr"),
        (lambda: fixed[(1,)](8, X, 2.0, X, BLOK=8), TypeError, r"_scale\(\) got an unexpected keyword"),
        (lambda: fixed[(1,)](8, X, [2.0], X), TypeError, r"factor is \[2.0\]"),
        (lambda: chosen[(1,)](8.0, X, 2.0, X), TypeError, "needs an int as count"),
        (lambda: fixed[(1,)](8, X, 2.0, X, BLOCK=None), ValueError, "positive int as BLOCK, not None"),
        (lambda: fixed[(1,)](8, X, 2.0, X, num_warps="4"), ValueError, "positive int as num_warps"),
        (lambda: half_configured[(1,)](8, X, 2.0, X), TypeError, "got no value for BLOCK"),
        (lambda: fixed[(1,)](8, X, 2.0, X.to("meta")), RuntimeError, "same device"),
        (
            lambda: fixed[(1,)](9, X, 2.0, X),
            kernport.KernelError,
            "_scale failed .* reads outside its tensors",
        ),
        (lambda: fixed[(1,)](8, X, 2.0, X, BLOCK=6), kernport.KernelError, "power of 2"),
        (lambda: chosen[lambda meta: (meta["n"],)](8, X, 2.0, X), KeyError, "n"),
    ],
)
def test_wrong_launch_names_its_cause_and_breaks_no_backend(launch, error, message):
    with kernport.simulate("mlu590"):
        with pytest.raises(error, match=message):
            launch()
        assert doubled(fixed, torch.randn(8)).backend == "mlu"


def test_cpu_tensors_need_the_simulator():
    with pytest.raises(kernport.NoKernelError, match=r"device cpu; .*kernport.simulate"):
        doubled(fixed, X)


@pytest.mark.gpu
def test_gpu_without_a_plugin_runs_it_on_tritons_defaults(monkeypatch):
    monkeypatch.setattr("kernport.decorator.planning.find_ownership", lambda *args: None)
    kernel = kernport.portable(axes={"BLOCK": "count"})(_scale)
    assert doubled(kernel, torch.randn(5000, device="cuda")).backend == "triton"


@pytest.mark.gpu
def test_cuda_graph_replays_the_launch():
    x, y = torch.randn(2, 5000, device="cuda")
    chosen[blocks](5000, x, 2.0, y)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        chosen[blocks](5000, x, 2.0, y)
    x.normal_()
    graph.replay()
    assert torch.equal(y, 2 * x)
