"""The products, attention, conv2d, the channel norms and resizing agree with PyTorch on drawn calls."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel

import cancellation
from layouts import (
    DEVICE,
    HAS_GPU,
    SPECIAL_VALUES,
    assert_as_pytorch,
    chips,
    dtypes,
    floats,
    laid_out,
    upstreams,
)

ZEROS = 0.0, -0.0
NO_INFINITY = *ZEROS, math.nan

# On a GPU, each example compiles its kernels.
few = settings(max_examples=15)

sides = st.sampled_from([5, 16, 1, 2, 8, 33, 72])
sides_or_none = st.sampled_from([5, 16, 1, 2, 8, 33, 72, 130, 0])
batches = st.sampled_from([2, 1, 3])


def frozen_among(*names):
    return st.frozensets(st.sampled_from(names), max_size=len(names) - 1)


def is_constant(tensor, dim):
    return tensor.size(dim) == 1 or tensor.stride(dim) == 0


def optional(strategy):
    return st.one_of(strategy, st.none())


def broadcasting_to(draw, shape, least_dims=0):
    kept = shape[draw(st.integers(0, len(shape) - least_dims)) :]
    return [draw(st.sampled_from([size, size, 1])) for size in kept]


@st.composite
def images(draw, shape, dtype, specials=SPECIAL_VALUES):
    """Channels last is too common to be left to chance."""
    if len(shape) > 2 and draw(st.booleans()):
        return draw(floats([shape[0], *shape[2:], shape[1]], dtype, specials)).movedim(-1, 1)
    return draw(floats(shape, dtype, specials))


@pytest.mark.parametrize("op", ["mm", "bmm"])
@few
@given(st.data(), chips, dtypes, upstreams, frozen_among("input", "mat2"))
def test_product_matches_pytorch(op, data, chip, dtype, upstream, frozen):
    batch = [data.draw(batches)] * (op == "bmm")
    rows, depth, columns = (data.draw(sides_or_none) for _ in range(3))
    a, b = (data.draw(floats([*batch, *shape], dtype)) for shape in ((rows, depth), (depth, columns)))
    out_dtype = data.draw(st.sampled_from([None, None, torch.float32]))
    assert_as_pytorch(chip, op, a, b, out_dtype, upstream=upstream, frozen=frozen)


@few
@given(st.data(), chips, dtypes, upstreams, frozen_among("input", "mat1", "mat2"))
def test_addmm_matches_pytorch(data, chip, dtype, upstream, frozen):
    rows, depth, columns = (data.draw(sides_or_none) for _ in range(3))
    shapes = broadcasting_to(data.draw, [rows, columns]), (rows, depth), (depth, columns)
    tensors = [data.draw(floats(shape, dtype)) for shape in shapes]
    out_dtype = data.draw(st.sampled_from([None, None, torch.float32]))
    keywords = {
        "beta": data.draw(st.sampled_from([1, 0, -0.5, 3])),
        "alpha": data.draw(st.sampled_from([1, -2, 0.3])),
    }
    assert_as_pytorch(chip, "addmm", *tensors, out_dtype, keywords, upstream=upstream, frozen=frozen)


@few
@given(st.data(), chips, dtypes, upstreams, frozen_among("input", "vec"))
def test_mv_matches_pytorch(data, chip, dtype, upstream, frozen):
    rows = data.draw(sides_or_none)
    depth = data.draw(sides_or_none | st.just(2100) if rows <= 8 else sides_or_none)
    matrix = data.draw(floats([rows, depth], dtype))
    vector = data.draw(floats([depth, data.draw(batches)], dtype))[:, 0]  # mostly strided
    assert_as_pytorch(chip, "mv", matrix, vector, upstream=upstream, frozen=frozen)


FLOAT8 = {
    "h100": [torch.float8_e4m3fn, torch.float8_e5m2],
    "mi300x": [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz],
}


@few
@given(st.data(), st.just("h100") if HAS_GPU else st.sampled_from(list(FLOAT8)), dtypes)
def test_scaled_mm_matches_pytorch(data, chip, dtype):
    """The other two chips have no fp8."""
    rows, depth, columns = (data.draw(sides_or_none) for _ in range(3))
    float8 = st.sampled_from(FLOAT8[chip])
    a, b = (
        data.draw(floats(shape, data.draw(float8), NO_INFINITY))
        for shape in ((rows, depth), (depth, columns))
    )
    scales = [
        data.draw(floats(data.draw(st.sampled_from([(), (1,), shape])), torch.float32, ()))
        for shape in ((rows, 1), (1, columns))
    ]
    keywords = {
        "bias": data.draw(optional(floats([columns], dtype))),
        "out_dtype": data.draw(st.sampled_from([dtype, dtype, None])),
    }
    assert_as_pytorch(None if HAS_GPU else chip, "scaled_mm", a, b, *scales, keywords)


@st.composite
def masks(draw, scores, dtype):
    shape = broadcasting_to(draw, scores, least_dims=2)
    if draw(st.booleans()):
        return draw(floats(shape, draw(st.sampled_from([dtype, torch.float32])), (-math.inf, 0.0)))
    share = draw(st.sampled_from([0.7, 0.2]))
    return draw(laid_out(shape, lambda stored, seed: (torch.rand(stored, generator=seed) < share).to(DEVICE)))


@pytest.mark.parametrize("hiding", ["nothing", "causal", "mask"])
@few
@given(st.data(), chips, dtypes, upstreams, frozen_among("query", "key", "value", "attn_mask"))
def test_attention_matches_pytorch(hiding, data, chip, dtype, upstream, frozen):
    draw = data.draw
    batch = draw(st.sampled_from([(1,), (2,), (), (2, 2)]))
    shared, group = draw(st.sampled_from([(1, 1), (2, 1), (1, 2), (2, 2), (1, 3)]))
    queries = draw(sides)
    keys = draw(sides | st.just(300) if queries <= 2 else sides)
    k_width = draw(st.sampled_from([16, 8, 3, 24, 64]))
    v_width = draw(st.sampled_from([k_width, k_width, 5, 32]))
    shapes = (shared * group, queries, k_width), (shared, keys, k_width), (shared, keys, v_width)
    # Whether a hidden NaN or infinity reaches a result differs among PyTorch's own kernels.
    specials = SPECIAL_VALUES if hiding == "nothing" else ZEROS
    query, key, value = (draw(floats([*batch, *shape], dtype, specials)) for shape in shapes)
    if query.dim() == 4 and query.stride(1) < query.stride(2):
        # Only PyTorch's fused kernels keep a projection's layout. With five dims, nobody does.
        query, key, value = query[None], key[None], value[None]
    scores = [*batch, shared * group, queries, keys]
    mask = draw(masks(scores, dtype)) if hiding == "mask" else None
    keywords = {
        "is_causal": hiding == "causal",
        "scale": draw(st.sampled_from([None, None, 0.1, -0.2, 0.0])),
        "enable_gqa": group > 1,
    }
    # These gradients are 0, so each backend gives only rounding errors of its own.
    if is_constant(key, -2):
        frozen |= {"query"}
    if is_constant(value, -2):
        frozen |= {"query", "key", "attn_mask"}
    if mask is not None and mask.shape[-1] == 1:
        frozen |= {"attn_mask"}
    args = query, key, value, mask, keywords
    bounds = cancellation.lone_causal_query if HAS_GPU and hiding == "causal" and queries == 1 else None
    with sdpa_kernel(SDPBackend.MATH):  # on a GPU, the fused ones refuse some masks
        assert_as_pytorch(
            chip, "scaled_dot_product_attention", *args, upstream=upstream, frozen=frozen, bounds=bounds
        )


def pairs(*values):
    return st.tuples(st.sampled_from(values), st.sampled_from(values))


GROUPINGS = {
    "dense": st.tuples(st.just(1), st.sampled_from([3, 8, 2, 20]), st.sampled_from([4, 1, 9, 16]))
    | st.just((1, 64, 64)),
    "grouped": st.tuples(st.sampled_from([2, 3]), st.sampled_from([2, 4, 5]), st.sampled_from([3, 1, 8])),
    "depthwise": st.tuples(st.sampled_from([4, 1, 3, 8]), st.just(1), st.sampled_from([1, 2, 9])),
}


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@pytest.mark.parametrize("grouping", GROUPINGS)
@few
@given(st.data(), chips, dtypes, upstreams, frozen_among("input", "weight", "bias"))
def test_conv2d_matches_pytorch(grouping, data, chip, dtype, upstream, frozen):
    draw = data.draw
    groups, channels, filters = draw(GROUPINGS[grouping])
    window, dilation = draw(pairs(3, 1, 2)), draw(pairs(1, 1, 2))
    padding = draw(pairs(1, 0, 2) | st.sampled_from(["same", "valid"]))
    stride = (1, 1) if padding == "same" else draw(pairs(1, 2, 3))
    size = [gap * (taps - 1) + draw(st.integers(1, 6)) for gap, taps in zip(dilation, window, strict=True)]
    # PyTorch's libraries differ in which zeros they multiply by an infinity, or by a weight of NaN.
    x = draw(images([draw(batches), groups * channels, *size], dtype, NO_INFINITY))
    x = x[0] if draw(st.integers(0, 4)) == 4 else x
    weight = draw(images([groups * filters, channels, *window], dtype, ZEROS))
    bias = draw(optional(floats([groups * filters], dtype)))
    options = stride, padding, dilation, groups
    assert_as_pytorch(chip, "conv2d", x, weight, bias, *options, upstream=upstream, frozen=frozen)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("op", ["batch_norm", "instance_norm"])
@few
@given(st.data(), chips, dtypes, upstreams, frozen_among("input", "weight", "bias"))
def test_channel_norm_matches_pytorch(op, training, data, chip, dtype, upstream, frozen):
    draw = data.draw
    planes = [(7,), (4, 4), (3, 5), (1, 9), (2, 3, 4), (150,), (2100,), *[()] * (op == "batch_norm")]
    plane, channels = draw(st.sampled_from(planes)), draw(st.sampled_from([3, 8, 1, 17]))
    is_running = not training or draw(st.booleans())
    # An infinite term makes the mean infinite on PyTorch's CPU, and mostly NaN on its GPU.
    specials = NO_INFINITY if training and is_running else SPECIAL_VALUES
    x = draw(images([draw(batches if plane else st.integers(5, 40)), channels, *plane], dtype, specials))
    of_vectors = draw(st.sampled_from([dtype, torch.float32]))
    # Only its CPU multiplies the weight out, which makes NaN of an infinite one.
    weight = draw(optional(floats([channels], of_vectors, NO_INFINITY)))
    # It takes a bias without a weight on some devices and in some dtypes only.
    has_bias = weight is not None or (of_vectors == dtype and not HAS_GPU)
    bias = draw(optional(floats([channels], of_vectors))) if has_bias else None
    mean = variance = None
    if is_running:
        mean, variance = (draw(floats([channels], of_vectors, (), may_broadcast=False)) for _ in range(2))
        variance.abs_()
        if HAS_GPU and bias is not None:  # cuDNN would update copies of strided ones
            mean, variance = mean.contiguous(), variance.contiguous()
    if plane == (1, 9) and upstream == "transposed":
        upstream = "strided"  # PyTorch's CPU misreads it for images of one row
    options = training, draw(st.sampled_from([0.1, 0.0, 1.0])), draw(st.sampled_from([1e-5, 0.1]))
    assert_as_pytorch(chip, op, x, mean, variance, weight, bias, *options, upstream=upstream, frozen=frozen)


@few
@given(st.data(), chips, dtypes, upstreams, frozen_among("v", "g"))
def test_weight_norm_matches_pytorch(data, chip, dtype, upstream, frozen):
    shape = data.draw(st.lists(st.sampled_from([5, 8, 1, 3, 17]), min_size=1, max_size=4))
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    norms = [] if dim == -1 else [size if at == dim % len(shape) else 1 for at, size in enumerate(shape)]
    # PyTorch's fused and composite backwards differ for an infinite `g`.
    v, g = data.draw(floats(shape, dtype)), data.draw(floats(norms, dtype, NO_INFINITY))
    if v.numel() == g.numel():  # then its gradient is 0, and each backend gives only rounding errors
        frozen |= {"v"}
    assert_as_pytorch(chip, "weight_norm", v, g, dim, upstream=upstream, frozen=frozen)


@st.composite
def resizings(draw, dtype):
    """An input, the result's size, and the scales as `interpolate` passes them."""
    shape = [draw(batches), draw(st.sampled_from([3, 1, 4, 8])), *draw(pairs(5, 8, 1, 2, 13, 32))]
    x = draw(images(shape, dtype))
    if draw(st.booleans()):
        return x, draw(pairs(7, 16, 1, 2, 5, 8, 26)), (None, None)
    scales = draw(pairs(2.0, 1.0, 0.5, 1.1, 1.7, 4.0))
    return x, [max(1, int(side * scale)) for side, scale in zip(shape[2:], scales, strict=True)], scales


@few
@given(dtypes.flatmap(resizings), chips, upstreams)
def test_nearest_resizing_matches_pytorch(resizing, chip, upstream):
    x, size, scales = resizing
    assert_as_pytorch(chip, "upsample_nearest2d", x, size, *scales, upstream=upstream)


@few
@given(resizings(torch.float32), chips)
def test_nearest_resizing_picks_the_bytes_that_pytorch_picks(resizing, chip):
    x, size, scales = resizing
    x = (40 * x).nan_to_num(0, 0, 0).abs().clamp(max=255).to(torch.uint8)
    assert_as_pytorch(chip, "upsample_nearest2d", x, size, *scales)


@few
@given(dtypes.flatmap(resizings), st.booleans(), chips, upstreams)
def test_bicubic_resizing_matches_pytorch(resizing, align_corners, chip, upstream):
    x, size, scales = resizing
    size = size[0], max(2, size[1])  # in a lone column, PyTorch's CPU repeats the first row
    assert_as_pytorch(chip, "upsample_bicubic2d_aa", x, size, align_corners, *scales, upstream=upstream)
