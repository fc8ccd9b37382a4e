"""`patch` under transformers' expert parallelism, on two real processes."""

import pytest
import torch.distributed as dist

import kernport
import ranks
from tiny_models import assert_alike, batch, loss_and_gradients, ops_run, tiny, transformers

pytestmark = pytest.mark.slow
distributed = pytest.importorskip("transformers.distributed")


def on_expert_parallel(plans, folder, options):
    def step(is_patched):
        config = distributed.DistributedConfig(ep_size=2, **options)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config).train()
        if is_patched:
            kernport.patch(model, norms=False, mlp=False, rope=False, loss=False)
        results = loss_and_gradients(model, batch(seed=dist.get_rank() * ("fsdp_size" in options)))
        return {name: getattr(each, "to_local", each.detach)() for name, each in results.items()}

    assert_alike(step(True), step(False))
    fused = {} if "tp_size" in options else {"linears": 1}  # tensor-parallel projections are called as usual
    assert ops_run(plans, backward=True) == {"moe_experts": 1, **fused}
    assert {plan.launch.sizes["experts"] for plan in plans if plan.op == "moe_experts"} == {2}


@pytest.mark.skipif(not hasattr(distributed.DistributedConfig, "ep_implementation"), reason="it is too old")
def test_each_rank_runs_its_own_experts_on_the_kernels(tmp_path):
    tiny("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16).save_pretrained(
        tmp_path
    )
    with ranks.started(2, tmp_path) as run:
        run(on_expert_parallel, tmp_path, {"tp_size": 2, "ep_implementation": "all_reduce"})
        run(on_expert_parallel, tmp_path, {"fsdp_size": 2, "ep_implementation": "all_to_all"})
