"""A plugin's op may share its name with the core's or another plugin's, and nothing stops working."""

import pytest
import torch
from torch.testing import assert_close

import kernport
from fakes import KNOWS_A_CHIP, adds_an_op, hook, kernels
from kernport.testing import observe

X = torch.randn(3, 20)

pytestmark = pytest.mark.filterwarnings("error::kernport.PluginWarning")


def ran(function, *args):
    with observe() as plans, kernport.strict():
        result = function(*args)
    return result, [(plan.op, plan.backend, plan.kernel) for plan in plans]


@pytest.mark.parametrize("name", ["precision", "catalog", "attention", "softmax_backward"])
def test_name_of_a_module_or_of_a_backward_is_free(install, name):
    install(f"has_{name}", adds_an_op(name))
    with kernport.simulate("h100"):
        result, [(_, _, kernel)] = ran(getattr(kernport.ops, name), X, -1)
    assert_close(result, X.softmax(-1))
    assert kernel == "own"


def test_op_answers_to_its_full_name_too(install):
    install("named", adds_an_op("shares"))
    assert getattr(kernport.ops, "named::shares") is kernport.ops.shares
    assert kernport.get_op("named::shares").name == "shares"
    assert [op.name for op in kernport.list_ops(family="named")] == ["shares"]


def test_core_op_takes_the_bare_name_and_disables_nothing(install, run):
    own = "[*portable_kernels(), replace(faulty_kernel('Sound', 'tuned'), op='triu')]"
    install("acme", adds_an_op("triu") + KNOWS_A_CHIP + kernels(own))
    theirs = getattr(kernport.ops, "acme::triu")
    with kernport.simulate("chip"):
        (upper, cores), (shares, plugins) = ran(kernport.ops.triu, X), ran(theirs, X, -1)
    assert_close((upper, shares), (X.triu(), X.softmax(-1)))
    assert (cores, plugins) == ([("triu", "acme", "triu_copy")], [("acme::triu", "acme", "tuned")])
    with kernport.simulate("mi300x"):
        assert ran(theirs, X, -1)[1] == [("acme::triu", "rocm", "own")]
        compiled = torch.compile(lambda x: theirs(x, -1), backend="aot_eager", fullgraph=True)
        assert_close(compiled(X), X.softmax(-1))
    assert {"triu", "acme::triu"} <= {op.name for op in kernport.list_ops("acme")}
    code, out, _ = run("check --backend acme --op acme::triu --dtype float32 --case 'odd rows'")
    assert (code, "ran: acme::triu" in out) == (0, True)


def test_vendor_that_replaces_a_core_ops_kernel_leaves_its_namesake_alone(install):
    install("namesake", adds_an_op("mm"))
    with kernport.simulate("mi300x"):
        result, plans = ran(getattr(kernport.ops, "namesake::mm"), X, -1)
    assert_close(result, X.softmax(-1))
    assert plans == [("namesake::mm", "rocm", "own")]


def test_schedule_still_reads_the_name_that_its_author_gave(install):
    source = """
        from dataclasses import replace
        from kernport.specs.catalog import built_in

        @hookimpl
        def kernport_ops():
            return [replace(built_in["log_softmax"].spec, aten=())]
    """
    install("copier", source)
    with kernport.simulate("mi300x"):
        result, [(op, _, _)] = ran(getattr(kernport.ops, "copier::log_softmax"), X, -1)
    assert_close(result, X.log_softmax(-1))
    assert op == "copier::log_softmax"


def test_table_means_the_plugins_own_kernel_where_the_cores_has_that_name_too(install):
    table = hook("tuning_table(profile)", "{'triu_copy': [Config(meta={'BYTES': 64})]}")
    install("tabled", adds_an_op("triu", kernel="triu_copy") + table, extends="cuda")
    with kernport.simulate("h100"), kernport.strict():
        assert kernport.explain("tabled::triu", X, -1).config.meta == {"BYTES": 64}
        assert_close(kernport.ops.triu(X), X.triu())


def test_two_plugins_ops_of_one_name_both_work_under_their_full_names(install):
    for name in "one", "other":
        install(name, adds_an_op("contested", kernel=f"{name}s"))
    for ask in lambda: kernport.ops.contested, lambda: kernport.get_op("contested"):
        with pytest.raises(kernport.NameClashError, match="'one::contested' or 'other::contested'"):
            ask()
    with kernport.simulate("h100"):
        plans = [ran(getattr(kernport.ops, f"{name}::contested"), X, -1)[1] for name in ("one", "other")]
    assert plans == [[("one::contested", "cuda", "ones")], [("other::contested", "cuda", "others")]]


def test_kernel_may_name_another_plugins_op_in_full(install):
    install("author", adds_an_op("portion"))
    own = "[replace(faulty_kernel('Sound', 'faster'), op='author::portion')]"
    install("tuner", "from dataclasses import replace" + kernels(own), extends="cuda")
    with kernport.simulate("h100"):
        assert ran(kernport.ops.portion, X, -1)[1] == [("portion", "tuner", "faster")]


@pytest.mark.skipif(not hasattr(torch.library, "get_kernel"), reason="enable() needs torch 2.9")
def test_core_op_keeps_the_aten_op_that_both_would_override(install):
    install("rival", adds_an_op("softmax").replace("aten=(), ", ""))
    with kernport.simulate("h100"), kernport.enable():
        result, plans = ran(torch.softmax, X, -1)
    assert_close(result, X.softmax(-1))
    assert [op for op, _, _ in plans] == ["softmax"]
