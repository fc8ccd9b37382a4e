"""The example scripts and the model benchmarks, run as their users run them."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import HAS_GPU

pytest.importorskip("transformers")

ROOT = Path(__file__).parents[2]
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
]


def output_of(*arguments, **environment):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", **environment}
    result = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher", [[], [*TORCHRUN, f"--nproc-per-node={1 if HAS_GPU else 2}"]], ids=["alone", "torchrun"]
)
def test_example_lowers_the_loss_and_saves_the_model(launcher, tmp_path):
    output = output_of(
        *launcher, "examples/finetune.py", "--output", tmp_path, KERNPORT_STRICT=str(int(HAS_GPU))
    )
    losses = [float(loss) for loss in re.findall(rf"on {'cuda' if HAS_GPU else 'cpu'}: loss (\S+)", output)]
    assert len(losses) == 4
    assert losses[-1] < 0.7 * losses[0]
    assert "LlamaForCausalLM -> linear_cross_entropy" in output
    assert (tmp_path / "model.safetensors").exists()


@pytest.mark.slow
def test_dpo_and_grpo_of_the_example_learn_their_preference():
    output = output_of("examples/preference_losses.py", KERNPORT_STRICT=str(int(HAS_GPU)))
    shares = re.findall(r"(\w+): even tokens went from (\d+)% to (\d+)%", output)
    assert [(name, int(before) < 60, int(after) > 80) for name, before, after in shares] == [
        ("DPO", True, True),
        ("GRPO", True, True),
    ]


@pytest.mark.slow
@pytest.mark.real_weights
def test_trl_example_lowers_the_loss_of_smollm2():
    pytest.importorskip("trl")
    output = output_of("examples/trl_sft.py", "--steps=2")
    first, second = map(float, re.findall(r"{'loss': '?([\d.]+)", output))
    assert (second < 0.8 * first, "SFTTrainer -> token_logprobs" in output) == (True, True)


@pytest.mark.gpu
def test_benchmark_gives_each_peers_speed_memory_and_loss():
    command = "benchmarks/training_step.py --peer eager --peer kernport --layers 1 --hidden 512 --tokens 256"
    eager, ours = json.loads(output_of(*command.split(), "--workload=dense-1b", "--json"))["training"]
    assert ours["loss"] == pytest.approx(eager["loss"], rel=1e-3)
    assert ours["peak_gib"] < eager["peak_gib"]
    assert ours["speed_up"] == pytest.approx(eager["ms"] / ours["ms"])


@pytest.mark.gpu
def test_every_workloads_loss_curve_follows_stocks():
    assert len(re.findall(r"\d to \d", output_of("benchmarks/loss_curves.py"))) == 6


@pytest.mark.parametrize("name", ["dense-1b", "mixed", "packed", "lora", "moe"])
def test_benchmarks_peers_compute_one_loss(name):
    pytest.importorskip("peft")
    from training_step import training_step
    from workloads import WORKLOADS

    small = {"intermediate_size": 32, "moe_intermediate_size": 16, "num_experts": 8, "head_dim": 8}
    workload = WORKLOADS[name]
    workload = replace(
        workload, hidden=32, layers=1, vocabulary=50, batch=1, tokens=1100 if workload.packed else 16
    )
    workload = replace(workload, config=workload.config | small | {"initializer_range": 0.2})
    # FlexAttention has no backward on a CPU.
    with torch.compiler.set_stance("force_eager"):
        peers = ["eager", "kernport"] if workload.packed else ["eager", "kernport", "compiled"]
        plain, *others = (training_step(workload, peer, "cpu")().item() for peer in peers)
    assert others == pytest.approx([plain] * len(others), rel=5e-3)


def test_packed_workload_has_documents_whose_starts_are_ignored():
    from workloads import WORKLOADS

    inputs = WORKLOADS["packed"].inputs("cpu")
    starts = (inputs["position_ids"][0] == 0).nonzero().flatten()
    assert 128 <= starts.diff().min() <= starts.diff().max() <= 1024
    assert inputs["labels"][0, starts].unique().tolist() == [-100]
    assert (inputs["labels"] == -100).float().mean() == pytest.approx(0.6, abs=0.005)


def test_own_kernel_runs_unchanged_on_each_vendor():
    output = output_of("examples/own_kernel.py", "mi300x", "mlu590")
    assert re.findall(r"(\S+).* backend (\w+), .*num_warps=(\d+).*: matches PyTorch", output) == [
        *[("cuda:", "cuda", "4")] * HAS_GPU,
        ("mi300x", "rocm", "2"),
        ("mlu590", "mlu", "1"),
    ]


@pytest.mark.gpu
def test_resnet_benchmark_times_each_setting_on_the_same_loss():
    output = output_of("benchmarks/resnet_step.py", "--batch", "8", "--side", "64")
    losses = [float(loss) for loss in re.findall(r"ms a step, loss (\S+)", output)]
    assert losses == pytest.approx([losses[0]] * 3, abs=0.05)


@pytest.mark.gpu
def test_generate_benchmark_times_a_model_patched_and_not():
    output = output_of("benchmarks/generate.py", "--model", "gpt2", "--cache", "dynamic", "--rounds", "1")
    patched, unpatched, ratio = map(
        float, re.fullmatch(r"gpt2, dynamic cache: (\S+) .*, (\S+) unpatched: (\S+)x\n", output).groups()
    )
    assert ratio == pytest.approx(patched / unpatched, abs=0.01)
