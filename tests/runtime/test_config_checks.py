"""A config is right for its call, or is passed over, or is an error that names its table."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import kernport
from fakes import KNOWS_A_CHIP, VENDOR, hook, kernels
from kernport import TableError
from kernport.ops import softmax
from kernport.testing import compare_with_pytorch, observe
from kernport.testing.calls import example_call, sample_call
from kernport.testing.dry_run import planned, planned_example
from kernport.testing.targets import find_targets
from kernport.tuning import load_table
from kernport.tuning.buckets import bucket_of
from kernport.tuning.spelling import meant_by
from kernport.tuning.tables import save_table

FLAGGEMS_TABLES = Path(__file__).parents[3] / "shared" / "tuning-tables"
OWNERS = {"h100": "cuda", "mi300x": "rocm", "mlu590": "mlu", "ascend910b": "ascend"}
X = torch.linspace(-3, 3, 5 * 100).view(5, 100)

pytestmark = pytest.mark.filterwarnings("error::kernport.PluginWarning")


@pytest.fixture
def bring(install, tmp_path):
    """Installs a table, as text or as configs, in a plugin that extends a backend."""

    def bring(table, extends="cuda"):
        path = tmp_path / "mine.yaml"
        path.write_text(table) if isinstance(table, str) else save_table(table, path, "Winners.")
        source = f"TABLE = tuning.load_table({str(path)!r})" + hook("tuning_table(profile)", "TABLE")
        install("mine", source, extends=extends)

    return bring


def broken():
    return {info.name for info in kernport.list_backends() if info.status == "broken"}


def exported(plans):
    """As `kernport tune --export` writes them, where the rule's configs win."""
    table = {}
    for plan in plans:
        if plan and plan.launch:
            table.setdefault(plan.kernel, []).append(replace(plan.config, when=bucket_of(plan.launch)))
    return table


@pytest.mark.parametrize("has_when", [True, False])
@pytest.mark.parametrize(
    ("op", "tuned", "used"),
    [
        ("batch_norm", (20, 2, 7, 7), (32, 2, 7, 7)),
        ("batch_norm", (3, 4, 3, 3), (4, 4, 3, 3)),
        ("instance_norm", (2, 2, 5, 5), (2, 2, 9, 9)),
    ],
)
def test_winner_that_cannot_cover_a_channel_is_passed_over(bring, device, op, tuned, used, has_when):
    def arguments(shape):
        flag = {"training": True} if op == "batch_norm" else {}
        return torch.randn(shape, device=device, requires_grad=True), None, None, flag

    def explained(shape):
        *args, keywords = arguments(shape)
        return kernport.explain(op, *args, **keywords)

    winners, usual = explained(tuned), explained(used)
    when = bucket_of(usual.forward.launch), bucket_of(usual.backward.launch)
    bring(
        {
            plan.kernel: [replace(plan.config, when=bucket if has_when else {})]
            for plan, bucket in zip((winners.forward, winners.backward), when, strict=True)
        }
    )
    with observe() as plans:
        assert compare_with_pytorch(op, arguments(used)) == []
    assert {plan.kernel for plan in plans} == {f"{op}_tiled", f"{op}_backward_tiled"}
    assert explained(tuned).config == winners.config
    lines = [line for line in str(explained(used)).splitlines() if "BLOCK_N must cover a channel's" in line]
    assert ["mine.yaml" in line for line in lines] == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize("chip", OWNERS)
def test_table_of_every_calls_winner_suits_every_other_call(bring, chip):
    """Where two calls share a bucket, each also gets the other's entry."""
    target = find_targets(OWNERS[chip], chip)[0]
    calls = {}
    for kernel, dtypes in target.kernel_dtypes():
        spec = kernport.get_op(kernel.op).spec
        if dtypes and kernel.op not in calls:
            calls[kernel.op] = [sample_call(spec, sample, dtypes[0]) for sample in spec.samples[::3]]
            calls[kernel.op] += [example_call(spec, benchmark) for benchmark in spec.benchmarks[:2]]

    def plans():
        return [plan for own in calls.values() for call in own for plan in call.plans(target)]

    before = plans()
    bring(exported(before), OWNERS[chip])
    after = plans()
    assert [plan.kernel for plan in after] == [plan.kernel for plan in before]
    assert sum("mine.yaml" in plan.config.source for plan in after if plan.config) > 0.9 * len(
        exported(before)
    )


@pytest.mark.parametrize("chip", OWNERS)
@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("META: {BLOCK_N: 0}", "BLOCK_N must be at least 1, not 0"),
        ("META: {BLOCK_ROWS: -4}", "BLOCK_ROWS must be at least 1, not -4"),
        ("META: {PROGRAMS_PER_CORE: -1}", "PROGRAMS_PER_CORE must be at least 0, not -1"),
        ("META: {BLOCK_N: 512.0}", "BLOCK_N must be an integer, not 512.0"),
        ("META: {BLOCK_N: true}", "BLOCK_N must be an integer, not True"),
        ("META: {BLOCK_N: 4k}", "BLOCK_N must be an integer, not '4k'"),
        ("META: {BLOCK_N: null}", "BLOCK_N must be an integer, not None"),
        (f"META: {{BLOCK_N: {10**400}}}", "BLOCK_N must be at most"),
        ("META: {BLOK_N: 512}", "no config key 'BLOK_N'; did you mean 'BLOCK_N'"),
        ("META: {block_n: 512}", "did you mean 'BLOCK_N'"),
        ("META: {TILE: 512}", "no config key 'TILE'; it has BLOCK_ROWS, BLOCK_N, PROGRAMS_PER_CORE"),
        ("META: {VECTOR: 4}", "no config key 'VECTOR'"),  # a parameter, which the schedule sets
        ("META: {num_warp: 4}", "no config key 'num_warp'"),
        ("META: {}, num_stages: 1000000000", "num_stages must be at most 64"),
        ("META: {}, block_n: 512", "did you mean 'BLOCK_N'"),
        ("META: {}, width: 512", "width belongs in when"),
        ("META: {}, maxnreg: -1", "maxnreg must be at least 0"),
        ("META: {}, when: {widht: 512}", "when names widht; choose from groups, rows, width"),
    ],
    ids=lambda value: value[:32],
)
def test_entry_that_no_call_can_use_is_blamed_on_its_table(bring, chip, entry, cause):
    bring(f"swiglu_blocks:\n- {{META: {{}}, when: {{rows: 64}}}}\n- {{{entry}}}", OWNERS[chip])
    with kernport.simulate(chip), kernport.strict():
        with pytest.raises(TableError, match=r"mine\.yaml: kernel 'swiglu_blocks', entry 2: ") as raised:
            kernport.ops.swiglu(X, X)
        assert_close(softmax(X, -1), X.softmax(-1))
    assert (cause in str(raised.value), broken()) == (True, set())


@pytest.mark.parametrize(
    ("chip", "op", "entry", "cause"),
    [
        ("h100", "mm_persistent", "META: {PIECES: 8}", "PIECES must be one of 1, 2, 4, not 8"),
        ("h100", "mm_persistent", "META: {GROUP_M: 0}", "GROUP_M must be at least 1"),
        ("h100", "mv_streamed", "META: {CACHE_HINTS: 2}", "CACHE_HINTS must be true or false, not 2"),
        ("h100", "mv_streamed", "META: {CACHE_HINTS: flase}", "must be true or false, not 'flase'"),
        ("h100", "swiglu_blocks", "META: {BLOCK_N: 1000}", "BLOCK_N must be a power of two, not 1000"),
        ("h100", "rms_norm_tiled", "META: {BLOCK_N: 4096}", "no config key 'BLOCK_N'"),
        ("mi300x", "swiglu_blocks", "META: {}, waves_per_ue: 2", "did you mean 'waves_per_eu'"),
        ("mi300x", "swiglu_blocks", "META: {}, waves_per_eu: two", "rocm's kernport_prune_configs raised"),
    ],
)
def test_value_outside_what_one_kernel_takes_is_blamed_on_its_table(bring, chip, op, entry, cause):
    bring(f"{op}: [{{{entry}}}]", OWNERS[chip])
    with (
        kernport.strict(),
        pytest.raises(TableError, match=rf"mine\.yaml: kernel '{op}', entry 1: .*{cause}"),
    ):
        planned_example(chip, op.rpartition("_")[0], (4096, 4096))
    assert broken() == set()


def test_pruner_that_rounds_a_tile_makes_it_usable(bring):
    bring("swiglu_blocks: [{META: {BLOCK_N: 1000}}]", "mlu")
    with kernport.simulate("mlu590"), kernport.strict(), observe() as plans:
        assert compare_with_pytorch("swiglu", (X, X.flip(0))) == []
    assert "mine.yaml" in plans[0].config.source


@pytest.mark.parametrize(
    ("kernel", "meta", "reason"),
    [
        ("mm_persistent", "BLOCK_K: 8", "needs a BLOCK_K of at least 16"),
        ("mm_persistent", "PARTS: 2", "PARTS must be 1"),
        ("mm_persistent", "BLOCK_N: 16, PIECES: 4", "too many PIECES"),
        ("mm_persistent", f"GROUP_M: {2**30}", "32 bits"),
        ("softmax_resident", "BLOCK_N: 4", "must hold a vector of 8"),
        ("softmax_resident", "HELD: 1000000", "the pruner left nothing"),
    ],
)
def test_entry_that_does_not_suit_the_call_leaves_it_the_kernels_own_config(bring, kernel, meta, reason):
    with kernport.strict():
        usual = planned_example("h100", kernel.rpartition("_")[0], (4096, 4096))
        bring(f"{kernel}: [{{META: {{{meta}}}}}]")
        found = planned_example("h100", kernel.rpartition("_")[0], (4096, 4096))
    assert (found.kernel, found.config, reason in str(found)) == (kernel, usual.config, True)


@pytest.mark.parametrize(
    "name",
    ["softmax_residant", "softmax_resdient", "Softmax-Resident", "softmaxresident", "resident_softmax"],
)
def test_misspelt_kernel_name_is_an_error(bring, name):
    bring(f"{name}: [{{META: {{HELD: 2}}}}]")
    with pytest.raises(TableError, match=rf"mine\.yaml: kernel '{name}'.*did you mean 'softmax_resident'"):
        planned("h100", (4096, 4096), op="softmax")


def test_other_kernels_name_is_no_misspelling_even_where_the_backend_lacks_it(install, bring):
    install("acme", KNOWS_A_CHIP + kernels("portable_kernels('mm')"))
    bring("bmm_tiled: [{META: {GROUP_M: 2}}]", "acme")
    with kernport.strict():
        assert planned_example("chip", "mm", (64, 64)).config.meta["GROUP_M"] == 8


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("rms_norm: [{META: {BLOCK_ROWS: 2}}]", "no installed kernel has this name"),
        (
            "rms_norm_tiled: [{META: {}, when: {dtype: bfloat16}}]",
            "dtype: bfloat16/bfloat16/bfloat16/float32",
        ),
        ("rms_norm_tiled: [{META: {}, maxnreg: 64}]", "mi300x has no launch option maxnreg"),
    ],
)
def test_explain_tells_of_an_entry_that_has_no_effect(bring, text, note):
    bring(text, "rocm")
    (refusal,) = planned_example("mi300x", "rms_norm", (64, 64)).forward.refusals
    assert ("mine.yaml" in refusal.reason, note in refusal.reason) == (True, True)


@pytest.mark.skipif(not FLAGGEMS_TABLES.is_dir(), reason="needs FlagGems' tables")
def test_flaggems_names_are_misspellings_of_no_kernel(install):
    tables = [load_table(path) for path in FLAGGEMS_TABLES.glob("*.yaml")]
    ours = {kernel.name for op in kernport.list_ops() for kernel in op.kernels}
    near = {meant_by(name, ours) for table in tables for name in table} - {None}
    target = find_targets("cuda", "h100")[1]
    ops = [op for op in kernport.list_ops() if near & {kernel.name for kernel in op.kernels}]
    calls = [sample_call(op.spec, sample, torch.float32) for op in ops for sample in op.spec.samples]
    before = [plan.config for call in calls for plan in call.plans(target)]
    for path in FLAGGEMS_TABLES.glob("*.yaml"):
        source = f"TABLE = tuning.load_table({str(path)!r})" + hook("tuning_table(profile)", "TABLE")
        install(path.stem + "_gems", source, extends="cuda")
    plans = [plan for call in calls for plan in call.plans(target)]
    assert [plan.config for plan in plans] == before
    assert "layer_norm_looped" in near & {plan.kernel for plan in plans}


def own_kernel(install, config, schedule="TrustsItsTile", more=""):
    table = hook("tuning_table(profile)", f"{{'own': [{config}]}}")
    install("acme", KNOWS_A_CHIP + kernels(f"[faulty_kernel({schedule!r})]") + table + more)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("meta={'ROWS': 0}", "ROWS must be at least 1, not 0"),
        ("meta={'ROWS': -1}", "ROWS must be at least 1, not -1"),
        ("meta={'ROWS': '2'}", "ROWS must be an integer, not '2'"),
        ("meta={'ROWS': [2]}", r"ROWS must be an integer, not \[2\]"),
        ("meta={'IDLE': -1}", "IDLE must be at least 0"),
        ("meta={'ROW': 2}", "the kernel has no config key 'ROW'"),
        ("meta={'ROWS': 2, 'ROW': 2}", "the kernel has no config key 'ROW'"),
        ("meta={'TILE_K': 2}", "the kernel has no config key 'TILE_K'"),
        ("meta={'num_warps': 2}", "num_warps belongs beside META"),
        ("num_warps=0", "num_warps must be at least 1"),
        ("num_warps='4'", "num_warps must be an integer"),
        ("num_stages=-1", "num_stages must be at least 0"),
        ("options={'ROWS': 2}", "ROWS belongs in META"),
        ("when={'dtype': torch.float32}", "when's dtype must be such as float32"),
        ("when={'width': '128'}", "when's width must be an integer"),
        ("when='wide'", "when must be a mapping"),
    ],
)
def test_kernel_that_states_nothing_is_protected_and_a_hooks_table_names_its_plugin(install, config, cause):
    own_kernel(install, f"Config({config})")
    place = "the table of the plugin 'acme': kernel 'own', entry 1"
    with kernport.simulate("chip"), pytest.raises(TableError, match=f"{place}: {cause}"):
        softmax(X, -1)


def test_stored_entry_may_keep_another_librarys_key_beside_the_kernels(install):
    own_kernel(install, "Config(meta={'ROWS': 2, 'TILE_K': 64})")
    with kernport.simulate("chip"):
        plan = kernport.explain("softmax", X, -1).forward
        assert_close(softmax(X, -1), X.softmax(-1))
    assert (plan.kernel, plan.config.meta["ROWS"]) == ("own", 2)
    assert "has no config key 'TILE_K'" in plan.refusals[0].reason


@pytest.mark.parametrize("key", ["IDLE", "SPARE", "HINT"], ids=["schedule", "function", "pruner"])
def test_key_without_a_default_stands_if_anything_reads_it(install, key):
    pruner = hook("prune_configs(launch, configs)", "[c for c in configs if c.meta.get('HINT') != 7]")
    own_kernel(install, f"Config(meta={{{key!r}: 1}})", more=pruner)
    with kernport.simulate("chip"), kernport.strict(), observe() as plans:
        assert_close(softmax(X, -1), X.softmax(-1))
    assert plans[0].config.meta[key] == 1


def test_zero_for_a_key_that_has_no_default_is_passed_over(install):
    own_kernel(install, "Config(meta={'SPARE': 0})")
    with kernport.simulate("chip"):
        found = kernport.explain("softmax", X, -1)
    assert (list(found.config.meta), "do not allow SPARE a 0" in str(found)) == (["ROWS", "BLOCK_N"], True)


def test_table_may_bring_the_keys_that_the_defaults_lack(install, monkeypatch):
    monkeypatch.setattr("faulty_kernels.TrustsItsTile.configs", lambda self, launch: [kernport.Config()])
    own_kernel(install, "Config(meta={'ROWS': 4, 'BLOCK_N': 128})")
    with kernport.simulate("chip"), kernport.strict(), observe() as plans:
        assert_close(softmax(X, -1), X.softmax(-1))
    assert plans[0].config.meta == {"ROWS": 4, "BLOCK_N": 128}


def test_error_of_a_launch_names_the_table_behind_its_config(install):
    own_kernel(install, "Config(meta={'ROWS': 3})")
    with (
        kernport.simulate("chip"),
        pytest.raises(kernport.KernelError, match=r"power of 2.*table of the plugin"),
    ):
        softmax(X, -1)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("c.with_meta(BLOCK_ROWS=0)", "BLOCK_ROWS must be at least 1, not 0"),
        ("c.with_meta(BLOCK_ROWS=c.meta['BLOCK_ROWS'] / 2)", "BLOCK_ROWS must be an integer"),
        ("c.with_meta(PROGRAMS_PER_CORE=-1)", "PROGRAMS_PER_CORE must be at least 0"),
        ("Config()", "cuda's kernport_prune_configs raised KeyError"),
    ],
)
def test_pruner_that_gives_a_bad_config_is_set_aside_and_the_owner_stays(install, change, reason):
    install("extra", hook("prune_configs(launch, configs)", f"[{change} for c in configs]"), extends="cuda")
    with kernport.simulate("h100"), kernport.strict(), pytest.warns(kernport.PluginWarning, match=reason):
        assert_close(softmax(X, -1), X.softmax(-1))
    assert broken() == {"extra"}


def test_pruner_that_shrinks_a_tile_below_its_call_leaves_the_call_to_the_next_kernel(install):
    install(
        "acme", VENDOR + hook("prune_configs(launch, configs)", "[c.with_meta(BLOCK_N=16) for c in configs]")
    )
    with kernport.simulate("chip"), kernport.strict(), observe() as plans:
        assert compare_with_pytorch("batch_norm", (X.t().contiguous(), None, None, {"training": True})) == []
    assert (plans[0].kernel, "must cover" in str(plans[0].refusals)) == ("batch_norm_looped", True)


def test_faulty_schedule_is_not_blamed_on_the_pruner_that_would_call_it(install):
    install("extra", kernels("[faulty_kernel('HasNoFootprint')]"), extends="cuda")
    with kernport.simulate("h100"), pytest.raises(kernport.KernelError, match="own of backend extra"):
        softmax(X, -1)
    assert broken() == set()
