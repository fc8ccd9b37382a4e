"""A tensor in place of a number is read on every call, and never loses a gradient in silence."""

import inspect

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import kernport
from kernport import nn
from kernport.testing.conformance import tensor_maker

SPECS = [op.spec for op in kernport.list_ops()]
LOGITS, TARGET = torch.randn(3, 4, generator=torch.Generator().manual_seed(0)), torch.arange(3)


def options_of(kinds):
    return [
        pytest.param(spec, name, id=f"{spec.name}-{name}")
        for spec in SPECS
        for name, parameter in inspect.signature(spec.reference).parameters.items()
        if parameter.annotation in kinds
        or (float in kinds and spec.name == "addmm" and parameter.default == 1)
    ]


# In PyTorch, a tensor in that place is a second operand.
INTEGERS = [option for option in options_of([int, int | None]) if option.id not in ("max-dim", "min-dim")]


def small_call(spec, name):
    """The smallest sample with something to compute, and of those one that has the option."""
    make = tensor_maker(torch.float32, "cpu")
    calls = [spec.by_name(sample.arguments(make)) for sample in spec.samples]
    sizes = [tree_leaves(next(iter(named.values())))[0] for named in calls]
    _, _, at = min(
        (calls[at].get(name) is None, first.numel() if torch.is_tensor(first) else first, at)
        for at, first in enumerate(sizes)
        if not torch.is_tensor(first) or (first.numel() > 8 and first.isfinite().all())
    )
    return {key: value for key, value in calls[at].items() if (name, key) != ("value", "src")}


@pytest.mark.parametrize(("spec", "name"), options_of([float, float | None]))
@pytest.mark.parametrize("value", [0.0, 0.5])
@pytest.mark.parametrize("chip", [None, "mi300x"])
def test_parameter_is_refused_by_name(spec, name, value, chip):
    named = small_call(spec, name) | {name: torch.nn.Parameter(torch.tensor(value))}
    with kernport.simulate(chip), pytest.raises(TypeError, match=name):
        getattr(kernport.ops, spec.name)(**named)


@pytest.mark.parametrize(("spec", "name"), [*options_of([float, float | None]), *INTEGERS])
def test_plain_tensor_is_read_anew_on_every_call(spec, name):
    given, compared = small_call(spec, name).get(name), 0
    is_real = inspect.signature(spec.reference).parameters[name].annotation not in (int, int | None)
    values = [0.5, 0.25] if is_real else [given or 0, 1, 0]
    if name.startswith("scales"):  # a small one leads past the image, where PyTorch reads stray memory
        values = [8.0, 4.0]
    option = torch.tensor(values[0])
    for value in values:
        outcomes = []
        for function, scalar in (
            # A random op's values are not PyTorch's.
            (getattr(kernport.ops, spec.name) if spec.is_random else spec.reference, value),
            (getattr(kernport.ops, spec.name), option.fill_(value)),
        ):
            torch.manual_seed(0)
            try:
                with kernport.simulate("mi300x"):
                    result = function(**small_call(spec, name) | {name: scalar})
                outcomes.append(result)
            except (IndexError, RuntimeError, ValueError) as error:
                outcomes.append(type(error))
        if isinstance(outcomes[0], type):
            assert outcomes[1] is outcomes[0]
        else:
            assert_close(outcomes[1], outcomes[0], rtol=1e-4, atol=1e-4, equal_nan=True)
            compared += 1
    assert compared


@pytest.mark.parametrize(
    ("module", "arguments", "names"),
    [
        (nn.CrossEntropyLoss, (LOGITS, TARGET), ["label_smoothing", "softcap", "z_loss"]),
        (nn.CrossEntropyLoss, (LOGITS, LOGITS.softmax(-1)), ["label_smoothing", "softcap", "z_loss"]),
        (
            lambda **options: nn.LinearCrossEntropyLoss(4, 5, **options),
            (LOGITS, TARGET),
            ["label_smoothing", "softcap", "z_loss"],
        ),
        (nn.JSDLoss, (LOGITS, LOGITS), ["beta"]),
        (lambda **options: nn.LayerNorm(4, **options), (LOGITS,), ["eps"]),
        (lambda **options: nn.RMSNorm(4, **options), (LOGITS,), ["eps", "weight_offset"]),
    ],
)
def test_modules_refuse_a_parameter_by_name(module, arguments, names):
    for name in names:
        with pytest.raises(TypeError, match=name):
            module(**{name: torch.nn.Parameter(torch.tensor(0.5))})(*arguments)


def test_transforms_and_tracers_refuse_it_too():
    def loss(softcap):
        return kernport.ops.cross_entropy(LOGITS, TARGET, softcap=softcap)

    cap = torch.tensor(2.0)
    with forward_ad.dual_level(), pytest.raises(TypeError, match="softcap"):
        loss(forward_ad.make_dual(cap, cap))
    for transformed in torch.func.grad(loss), torch.func.jacfwd(loss), torch.compile(loss, backend="eager"):
        with pytest.raises(TypeError, match="softcap"):
            transformed(cap.clone().requires_grad_())


def test_parameter_is_a_number_where_no_gradient_is_recorded(device):
    logits, target, cap = LOGITS.to(device), TARGET.to(device), torch.nn.Parameter(torch.tensor(2.0))
    with torch.no_grad():
        loss = kernport.ops.cross_entropy(logits, target, softcap=cap)
    assert_close(loss, torch.nn.functional.cross_entropy(2 * (logits / 2).tanh(), target))
