"""Writing a backend as a stranger would: in a new environment outside the checkout, from built wheels.

`make test-outside` runs these. They install packages, so `make test` leaves them out.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
LEFT_OUT = shutil.ignore_patterns("*.egg-info", "__pycache__", "build")


def shell_in(folder):
    """Runs a script there with the environment active, and gives what it printed."""
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    path = f"{folder / 'env' / 'bin'}{os.pathsep}{os.environ['PATH']}"

    def shell(script):
        result = subprocess.run(
            ["bash", "-ec", script],
            cwd=folder,
            env=inherited | {"PATH": path},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-5000:]
        return result.stdout

    return shell


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("outside")


@pytest.fixture(scope="module")
def core_only(folder):
    source = folder / "source"
    for name in "core", "plugins":
        shutil.copytree(ROOT / name, source / name, ignore=LEFT_OUT)
    for name in "README.md", "pyproject.toml", "setup.cfg":
        shutil.copy(ROOT / name, source)
    shell = shell_in(folder)
    shell(f"""
        {sys.executable} -m venv env
        pip install torch=={torch.__version__.split("+")[0]} pytest
        pip wheel --no-deps --wheel-dir wheels ./source ./source/plugins/*
        rm -r source
        pip install "$(echo wheels/kernport-*.whl)[simulate]"
    """)
    return shell


@pytest.fixture
def shell(core_only):
    yield core_only
    core_only("pip list --format freeze | grep -io '^kernport[-_][^=]*' | xargs -r pip uninstall --yes")


def test_new_backend_installs_and_passes_the_kit_unedited(shell):
    output = shell(
        "kernport new-backend acme && pip install -e kernport-acme && kernport check --backend acme"
    )
    assert re.search(r"acme on acme-example \(simulated\): \d{3,} passed, 0 failed, 0 skipped", output)
    assert "No kernel was offered" not in output
    assert "\nNo device has a dtype for scaled_mm\n" in output
    assert output.endswith("\nok\n")
    tested = shell("cd kernport-acme && pytest -k 'test_tuning or (acme-example-softmax and float32)'")
    assert "ran: softmax" in tested


def test_tutorial_works_as_written(shell):
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    steps = []
    for language, text in blocks:
        if language == "sh":
            steps.append(text)
        elif language != "text":
            path, continued = re.match(r"# ([^\s,]+)(, continued)?", text).groups()
            steps.append(f"cat {'>>' if continued else '>'} {path} <<'END'\n{text}END\n")
    output = shell("".join(steps))
    shown = [line for language, text in blocks if language == "text" for line in text.splitlines()]
    assert [line for line in shown if line not in output] == []
    assert "\nok\n" in output


@pytest.mark.parametrize(
    ("example", "ran"),
    [
        ("kernport-new-op", "squared_relu"),
        ("kernport-one-kernel", "swiglu"),
        ("kernport-only-table", "geglu"),
    ],
)
def test_example_plugin_installs_and_passes_its_tests(shell, folder, example, ran):
    shutil.copytree(ROOT / "examples" / example, folder / example, ignore=LEFT_OUT)
    output = shell(f"pip install wheels/kernport_*.whl ./{example} && pytest {example}/tests")
    assert set(re.findall(r"ran: (.*)", output)) == {ran}
