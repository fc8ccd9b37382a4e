"""`Chain` hands each launch the tensors that it names."""

import pytest
import torch

from kernport import Config
from kernport.kernels.chains import Chain
from kernport.testing.dry_run import planned


@pytest.mark.parametrize("names", [["y"], ["y", "x"]], ids=len)
def test_launch_gets_whole_tensors_however_few_it_names(names):
    received, tensors = [], {"x": torch.zeros(3, 8), "y": torch.ones(3, 8)}
    launch = planned("h100", (3, 8)).forward.launch
    chain = Chain(launch, Config(), lambda *_, **__: lambda *given: received.extend(given))
    chain.add(None, 1, names)
    chain.runner()(*tensors.values())
    assert list(map(id, received)) == [id(tensors[name]) for name in names]
