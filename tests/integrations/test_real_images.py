"""A whole image model with its real weights, on the kernels."""

from collections import Counter

import pytest
import torch

import kernport
from kernport.testing import observe

transformers = pytest.importorskip("transformers")

pytestmark = [pytest.mark.slow, pytest.mark.real_weights]


def striped_image(side):
    """Wavy black and white stripes on green, normalized as for ImageNet."""
    y, x = torch.meshgrid(*[torch.linspace(-1, 1, side)] * 2, indexing="ij")
    stripes = torch.sin(18 * x + 3 * torch.sin(4 * y)).sign().clamp(min=0)
    pixels = torch.where(x**2 + 2 * y**2 < 0.8, stripes, torch.tensor([0.3, 0.5, 0.2])[:, None, None])
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return ((pixels - mean) / deviation)[None]


@torch.no_grad()
def test_resnet50_gives_pytorchs_top_five_classes_in_simulation():
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    image = striped_image(64)
    expected = model(image).logits
    with kernport.simulate("mlu590", cores=2), kernport.strict(), kernport.enable(), observe() as plans:
        actual = model(image).logits
    assert actual.topk(5).indices.tolist() == expected.topk(5).indices.tolist()
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    ran = Counter(plan.op for plan in plans if plan.kernel)
    assert (ran["conv2d"], ran["batch_norm"], ran["addmm"]) == (53, 53, 1)
