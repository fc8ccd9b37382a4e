import torch

import kernport

pytest_plugins = ["kernport.testing.pytest_plugin"]
kernport_conformance = "only_table"


def configs_on(device):
    with kernport.simulate(device):
        plans = kernport.explain("geglu", torch.empty(8, 4096), torch.empty(8, 4096))
    return [(plan.config.meta["BLOCK_N"], plan.config.num_warps) for plan in (plans.forward, plans.backward)]


def test_table_sets_the_configs_and_the_owners_pruner_has_the_last_word():
    assert configs_on("mi300x") == [(512, 2), (1024, 16)]


def test_other_architectures_keep_their_defaults():
    assert configs_on("mi250x") == [(2048, 2), (2048, 2)]
