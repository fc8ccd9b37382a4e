"""The example scripts and the model benchmarks, run as their users run them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from conftest import HAS_GPU

pytest.importorskip("transformers")

ROOT = Path(__file__).parent.parent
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


@pytest.mark.gpu
def test_benchmark_gives_each_peers_speed_memory_and_loss():
    command = "benchmarks/training_step.py --peer eager --peer kernport --layers 1 --hidden 512 --tokens 256"
    eager, ours = json.loads(output_of(*command.split(), "--rounds=1", "--json"))["training"]
    assert ours["loss"] == pytest.approx(eager["loss"], rel=1e-3)
    assert ours["peak_gib"] < eager["peak_gib"]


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
    output = output_of("benchmarks/generate.py", "--model", "gpt2", "--rounds", "1")
    patched, unpatched, ratio = map(
        float, re.fullmatch(r"gpt2: (\S+) .*, (\S+) unpatched: (\S+)x\n", output).groups()
    )
    assert ratio == pytest.approx(patched / unpatched, abs=0.01)
