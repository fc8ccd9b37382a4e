"""`kernport run`, on scripts that know nothing of Kernport."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

BIN = str(Path(sys.executable).parent)
TRAINING = """
    import os, sys
    os.environ["HF_HOME"] = "/set/by/the/script"
    import torch, transformers
    from huggingface_hub import constants

    assert constants.HF_HOME == "/set/by/the/script"
    config = transformers.Qwen3Config(
        vocab_size=99, hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=4,
        num_key_value_heads=2, head_dim=8,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if "reload" in sys.argv:
        model.save_pretrained("saved")
        model = transformers.AutoModelForCausalLM.from_pretrained("saved").train()
        model.model.layers[0].mlp.act_fn.register_forward_hook(lambda *args: None)
    for tokens in 5, 6, 7:
        ids = torch.randint(99, (2, tokens))
        (loss := model(ids, labels=ids).loss).backward()
    print(loss.item())
"""


@pytest.fixture
def start(tmp_path):
    def start(source, *command, **variables):
        (tmp_path / "script.py").write_text(textwrap.dedent(source))
        environment = os.environ | {"PATH": BIN + os.pathsep + os.environ["PATH"], **variables}
        return subprocess.run(
            [sys.executable, *command],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
            timeout=300,
        )

    return start


RUN = "-m", "kernport", "run"
SIMULATED = {"KERNPORT_SIMULATE": "h100"}


def counts(rows, name):
    return {row[name]: row["count"] for row in rows}


@pytest.mark.slow
def test_script_gets_its_own_loss_and_a_summary_of_what_really_ran(start, tmp_path):
    pytest.importorskip("transformers")
    plain = start(TRAINING, "script.py", "reload")
    result = start(TRAINING, *RUN, "--report", "ran.json", "script.py", "reload", **SIMULATED)
    assert result.returncode == 0, result.stderr
    deepspeeds_line = r".*\[real_accelerator\.py.*\n"  # which it logs on import
    ours, theirs = (float(re.sub(deepspeeds_line, "", each.stdout)) for each in (result, plain))
    assert ours == pytest.approx(theirs, rel=1e-6)
    report = json.loads((tmp_path / "ran.json").read_text())
    forward = {"rms_norm": 6, "add_rms_norm": 3, "linears": 3, "rms_norm_rope": 6, "linear_cross_entropy": 3}
    backward = forward | {"rms_norm": 3, "add_rms_norm": 6}  # a layer's first norm adds the stream's gradient
    assert counts(report["calls"], "op") == forward | {f"{op} (backward)": n for op, n in backward.items()}
    reason = "its act_fn cannot be fused: it has hooks, or a forward of its own"
    assert report["fallbacks"] == [{"what": "Qwen3MLP", "reason": reason, "count": 3}]
    assert [model["model"] for model in report["models"]] == ["Qwen3ForCausalLM"]
    assert "6 x rms_norm: cuda/rms_norm_tiled (simulated)\n" in result.stderr
    assert f"3 x Qwen3MLP: {reason}" in result.stderr


TRAINERS = """
    import json, sys, torch
    sys.path.insert(0, sys.argv[1])
    import trainers
    from tiny_models import batch, tiny

    def outcome(kind, **settings):
        return trainers.outcome(trainers.make_trainer(kind, ".", torch.device("cpu"), **settings))

    reference = {"ref_model": trainers.changed(tiny("qwen3"))}
    found = [outcome("DPO", given=reference, precompute_ref_log_probs=True)]
    found.append(outcome("plain", label_smoothing_factor=0.1))
    found.append({"logits": tiny()(**batch()).logits.sum().item()})
    print(json.dumps(found))
"""


@pytest.mark.slow
def test_trainers_run_our_heads_and_a_script_gets_the_logits_that_it_reads(start, tmp_path):
    pytest.importorskip("trl")
    arguments = "script.py", str(Path(__file__).parents[1] / "support")
    plain, result = (
        start(TRAINERS, *arguments),
        start(TRAINERS, *RUN, "--report=ran.json", *arguments, **SIMULATED),
    )
    assert result.returncode == 0, result.stderr
    for ours, theirs in zip(
        *(json.loads(each.stdout.splitlines()[-1]) for each in (result, plain)), strict=True
    ):
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-4)
    report = json.loads((tmp_path / "ran.json").read_text())
    ran = counts(report["calls"], "op")
    assert (ran["token_logprobs (backward)"], ran["token_logprobs"], ran["linear_cross_entropy"]) == (
        4,
        10,
        6,
    )
    assert [model["model"] for model in report["models"]] == ["DPOTrainer", "Trainer", "LlamaForCausalLM"]
    assert counts(report["fallbacks"], "what") == {"the logits": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "processes"),
    [
        (("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", *RUN), 1),
        ((*RUN, "--report=ran.json", "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"), 2),
        (("-m", "accelerate.commands.launch", "--cpu", "--num_processes=1", *RUN), 1),
    ],
    ids=["under torchrun", "around torchrun", "under accelerate"],
)
def test_launcher_gets_one_summary(start, tmp_path, command, processes):
    pytest.importorskip("accelerate")
    option = ["--report=ran.json"] * (processes == 1)
    result = start(TRAINING, *command, *option, "script.py")
    assert result.returncode == 0, result.stderr
    report = json.loads((tmp_path / "ran.json").read_text())
    assert (result.stderr.count("kernport run:"), report["processes"]) == (1, processes)
    assert counts(report["fallbacks"], "what")["gated_mlp"] == 3 * processes
    assert "no working backend matches the device cpu" in result.stderr


@pytest.mark.parametrize("how", [["script.py"], ["-m", "script"]], ids=["script", "module"])
def test_script_starts_as_under_python_and_keeps_its_arguments_and_status(start, tmp_path, how):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MARK = 'own'")
    source = """
        import sys, sitecustomize
        print(__name__, sys.argv[1:], sys.path, sitecustomize.MARK, "torch" in sys.modules)
        sys.exit(7)
    """
    paths = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    arguments = *how, "--help", "--report", "-m", "--", "a b"
    plain, result = (
        start(source, *before, *arguments, PYTHONPATH=paths, TMPDIR=str(tmp_path)) for before in ((), RUN)
    )
    assert (result.returncode, result.stdout) == (7, plain.stdout)
    assert result.stderr == "kernport run: the script created no transformers model, so nothing was patched\n"
    assert list(tmp_path.glob("kernport-run-*")) == []


@pytest.mark.slow
def test_script_that_a_signal_ends_gives_that_status(start, tmp_path):
    result = start(
        "import os, signal; os.kill(os.getpid(), signal.SIGTERM)", *RUN, "script.py", TMPDIR=str(tmp_path)
    )
    assert result.returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.py", "there is no script at absent.py"),
        ("--report absent/ran.json script.py", "the folder absent does not exist"),
        ("--report . script.py", "the report cannot be written to ."),
        ("--report script.py script.py", "the report would overwrite the script script.py"),
    ],
)
def test_bad_command_is_refused_before_the_script_starts(run, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "script.py").write_text("raise SystemExit(5)")
    assert run(f"run {arguments}") == (2, "", f"kernport: {message}\n")
