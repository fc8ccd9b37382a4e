"""Hypothesis strategies for small tensors of any layout."""

import torch
from hypothesis import strategies as st


@st.composite
def strided(draw, device, shape=None, max_dims=4):
    """Permuted, sliced, shifted and broadcast at random. Its values are small integers, so sums are exact."""
    if shape is None:
        shape = draw(st.lists(st.sampled_from([1, 2, 3, 5, 8]), min_size=1, max_size=max_dims))
    order = draw(st.permutations(range(len(shape))))
    kinds = [draw(st.sampled_from(["whole", "whole", "every other", "shifted", "broadcast"])) for _ in shape]
    stored = {
        "whole": lambda n: n,
        "every other": lambda n: 2 * n,
        "shifted": lambda n: n + 1,
        "broadcast": lambda n: 1,
    }
    cuts = {"every other": slice(None, None, 2), "shifted": slice(1, None)}
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    values = torch.randint(-4, 5, [stored[kinds[dim]](shape[dim]) for dim in order], generator=generator)
    values = values.to(device, torch.float32).permute([order.index(dim) for dim in range(len(shape))])
    return values[tuple(cuts.get(kind, slice(None)) for kind in kinds)].expand(shape)
