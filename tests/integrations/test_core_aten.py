"""The manual's share of Core ATen is what a bare device really runs."""

import re
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import kernport
from core_aten import CORE, RANDOM, UNINITIALIZED, core_call

_PAGE = (Path(__file__).parents[2] / "docs/bare-devices.md").read_text()
SECTION = _PAGE.partition("## Core ATen\n")[2].partition("\n## ")[0]
UNSERVED = {name for row in re.findall(r"^\|(.*?)\|", SECTION, re.M) for name in re.findall("`(.*?)`", row)}


def run_on(device, name):
    """The results, and the arguments, which the op may change."""
    args, kwargs = tree_map_only(torch.device, lambda _: device, core_call(name))
    args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to(device, copy=True), (args, kwargs))
    results = tree_leaves((CORE[name](*args, **kwargs), args))
    results = [each for each in results if not isinstance(each, str)]
    if name == "_native_batch_norm_legit_no_training":
        del results[1:3]  # the saved statistics, which only the CPU leaves empty
    assert all(x.device.type == device.type for x in results if isinstance(x, torch.Tensor))
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, results)


@pytest.mark.parametrize("name", [name for name in CORE if name not in UNSERVED])
def test_overload_gives_the_cpus_result(bare, name):
    expected = run_on(torch.device("cpu"), name)
    with kernport.enable():
        actual = run_on(bare, name)
    if name in RANDOM | UNINITIALIZED:
        assert (actual[0].shape, actual[0].stride()) == (expected[0].shape, expected[0].stride())
        assert actual[0].dtype == expected[0].dtype
    if name in RANDOM:  # 0.12 is four standard errors for `randn`
        moments = (torch.std_mean(results[0].float()) for results in (actual, expected))
        torch.testing.assert_close(*moments, atol=0.12, rtol=0)
    elif name not in UNINITIALIZED:
        torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("name", sorted(UNSERVED & CORE.keys()))
def test_overload_that_the_manual_lists_is_missing(bare, name):
    with kernport.enable(), pytest.raises(kernport.MissingOpError):
        run_on(bare, name)


def test_manual_states_the_share():
    served = len(CORE.keys() - UNSERVED)
    assert served >= 0.9 * len(CORE)
    if f"torch {torch.__version__.rpartition('.')[0]} " in SECTION:  # other releases tag other overloads
        assert f"{served} of the {len(CORE)} overloads ({served / len(CORE):.0%})" in SECTION
