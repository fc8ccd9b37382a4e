"""What the core's tests and the shipped plugins' share: `pytest -p kernport.testing.fixtures`."""

from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

# Several workers share few cores.
torch.set_num_threads(1)

if find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    # The same examples in every run. `--hypothesis-profile explore` draws others.
    settings.register_profile(
        "explore", deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    settings.register_profile("seeded", settings.get_profile("explore"), derandomize=True)
    settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded() -> None:
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def cache_folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """An empty one, so that the user's autotuning results change no plan."""
    monkeypatch.setenv("KERNPORT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(params=["softmax", "log_softmax"])
def op(request: pytest.FixtureRequest) -> str:
    """Each op of the family for which every shipped plugin has kernels of its own."""
    return str(request.param)
