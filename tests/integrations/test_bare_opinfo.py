"""PyTorch's OpInfo samples on a bare device, for ops that reach a kernel only through a lowering's glue or a
decomposition. The CPU is the judge."""

from itertools import islice

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import kernport

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

_FUNCTIONAL = (
    "binary_cross_entropy_with_logits conv1d conv_transpose1d conv_transpose2d cosine_similarity glu "
    "group_norm hardshrink huber_loss mse_loss multi_margin_loss nll_loss normalize pixel_shuffle prelu "
    "unfold"
)
_OTHERS = (
    "addmv addr amin aminmax baddbmm block_diag bucketize cov cross cumprod diag_embed diagonal_scatter diff "
    "dot einsum flip index_fill isclose kron logsumexp nan_to_num nansum native_layer_norm norm outer repeat "
    "repeat_interleave roll slice_scatter stack std_mean take_along_dim tensordot trace tril var xlogy"
)
NAMES = [*_OTHERS.split(), *(f"nn.functional.{name}" for name in _FUNCTIONAL.split())]
_SAMPLES, _MOST_ELEMENTS = 2, 1000


def samples_of(name, *, requires_grad):
    from torch.testing._internal.common_methods_invocations import op_db

    info = next(info for info in op_db if info.name == name)
    every = info.sample_inputs("cpu", torch.float32, requires_grad=requires_grad and info.supports_autograd)
    calls = [((sample.input, *sample.args), sample.kwargs) for sample in islice(every, 40)]
    small = [call for call in calls if 1 < sum(x.numel() for x in tensors_in(call)) < _MOST_ELEMENTS]
    small = small or calls[:1]
    return info, small[:: -max(len(small) // _SAMPLES, 1)][:_SAMPLES]


def tensors_in(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def moved(call, device):
    return tree_map_only(
        torch.Tensor, lambda x: x.detach().to(device, copy=True).requires_grad_(x.requires_grad), call
    )


def with_gradients(info, args, kwargs):
    results = tensors_in(info(*args, **kwargs))
    if outputs := [result for result in results if result.requires_grad]:
        inputs = [tensor for tensor in tensors_in((args, kwargs)) if tensor.requires_grad]
        upstream = [torch.linspace(0.5, 1, y.numel()).view(y.shape).to(y.device) for y in outputs]
        results += torch.autograd.grad(outputs, inputs, upstream, materialize_grads=True)
    return results


def written(info, args, kwargs):
    """What the `out=` and in-place forms leave, of those that the op has."""
    result, found = info(*args, **kwargs), []
    if info.supports_out:
        outs = tuple(each.new_empty(0) for each in tensors_in(result))
        info(*args, **kwargs, out=outs if len(outs) > 1 else outs[0])
        found += outs
    if info.inplace_variant and result.shape == args[0].shape:
        info.inplace_variant(*args, **kwargs)
        found.append(args[0])
    return [*tensors_in(result), *found]


@pytest.mark.parametrize("run", [with_gradients, written])
@pytest.mark.parametrize("name", NAMES)
def test_a_sample_matches_the_cpu(bare, name, run):
    info, calls = samples_of(name, requires_grad=run is with_gradients)
    with kernport.enable():
        for call in calls:
            found, expected = (run(info, *moved(call, device)) for device in (bare, "cpu"))
            assert {tensor.device for tensor in found} == {bare}
            torch.testing.assert_close(
                [x.cpu() for x in found], expected, atol=1e-3, rtol=1e-4, equal_nan=True
            )
