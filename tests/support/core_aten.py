"""The overloads of Core ATen, and an ordinary call of each."""

import torch

from kernport.integrations.bare.overloads import find_overload, name_of

aten = torch.ops.aten
_EVERY_OP = filter(None, map(find_overload, torch._C._dispatch_get_all_op_names()))
CORE = dict(sorted((name_of(op), op) for op in _EVERY_OP if torch.Tag.core in op.tags))
CPU = {"device": torch.device("cpu")}
RANDOM = {"rand", "randn", "randperm", "native_dropout"}
UNINITIALIZED = {"empty.memory_format", "empty_strided"}


def core_call(name):
    """Its arguments and keywords, on the CPU."""
    torch.manual_seed(0)
    *args, last = _calls().get(name) or _pointwise_call(name)
    return (args, last) if isinstance(last, dict) else ([*args, last], {})


def _pointwise_call(name):
    def operand(argument):
        if "Tensor" not in str(argument.type):
            return 3
        if name.startswith("bitwise") or argument.name == "condition":
            return torch.randint(-9, 9, (3, 5)) if argument.name != "condition" else torch.rand(3, 5) < 0.5
        return (torch.randn(3, 5) * 8).round() / 8 + (name == "acosh")

    assert torch.Tag.pointwise in CORE[name].tags, f"{name} needs a call in this file"
    arguments = CORE[name]._schema.arguments
    keywords = {"rounding_mode": "floor"} if name.endswith("_mode") else {}
    keywords |= {each.name: torch.empty(0) for each in arguments if each.is_out}
    given = [each for each in arguments if not each.kwarg_only]
    return *(operand(each) for each in given if not each.has_default_value() or each.name == "min"), keywords


def _calls():
    r = torch.randn
    x, line, image, volume, channels = r(4, 6), r(2, 4, 6), r(2, 4, 6, 6), r(1, 2, 4, 4, 4), r(4)
    rows, index, variance = torch.tensor([2, 0, 2]), torch.randint(4, (3, 6)), channels.abs()
    distinct, filters = x.argsort(0)[:3], r(3, 4, 3, 3)
    convolution = [1, 1], [1, 1], [1, 1], False, [0, 0], 1
    pool, (pooled, places) = ([2, 2], [2, 2], [0, 0]), aten.max_pool2d_with_indices(image, [2, 2])
    _, *group_stats = aten.native_group_norm(image, channels, channels, 2, 4, 36, 2, 1e-5)
    _, *row_stats = aten.native_layer_norm(x, [6], x[0], x[1], 1e-5)
    shared = {
        "alias any mean nonzero prod sort sym_is_contiguous sym_numel sym_storage_offset _pdist_forward": (
            x,
        ),
        "argmax argmin any.dim cumsum max.dim min.dim prod.dim_int sym_size.int sym_stride.int": (x, 1),
        "amax amin any.dims flip mean.dim sum.dim_IntList var.correction var.dim": (x, [1]),
        "_softmax _log_softmax": (x, 1, False),
        "rand randn empty.memory_format": ([40, 50], CPU),
        "adaptive_avg_pool1d avg_pool1d": (line, [4]),
        "_adaptive_avg_pool2d avg_pool2d max_pool2d_with_indices": (image, [4, 2]),
        "_adaptive_avg_pool3d avg_pool3d max_pool3d_with_indices": (volume, [3, 2, 2]),
        "constant_pad_nd reflection_pad2d replication_pad2d": (image, [1, 2, 0, 3]),
        "reflection_pad3d replication_pad3d": (volume, [1, 2, 0, 3, 1, 1]),
        "fill.Scalar full_like": (x, 2.5),
        "view resize_": (x, [3, 8]),
        "diagonal unsqueeze topk": (x, 2),
    }
    return {name: call for names, call in shared.items() for name in names.split()} | {
        "_adaptive_avg_pool2d_backward": (r(2, 4, 4, 2), image),
        "_cdist_forward": (x, r(3, 6), 2.0, None),
        "_embedding_bag": (x, rows, torch.tensor([0, 2])),
        "_fft_c2r": (torch.fft.rfft(x), [1], 0, 6),
        "_fft_r2c": (x, [1], 0, True),
        "_local_scalar_dense": (r(()),),
        "_native_batch_norm_legit": (image, channels, channels, r(4), variance, True, 0.1, 1e-5),
        "_native_batch_norm_legit.no_stats": (image, channels, channels, True, 0.1, 1e-5),
        "_native_batch_norm_legit_no_training": (image, channels, channels, r(4), variance, 0.1, 1e-5),
        "_to_copy": (x.T, {"dtype": torch.bfloat16}),
        "addmm": (channels, x, r(6, 4)),
        "arange.start_step": (1, 20, 3, CPU),
        "as_strided": (x, [3, 3], [2, 1]),
        "avg_pool2d_backward": (pooled, image, *pool, False, True, None),
        "bmm": (line, r(2, 6, 3)),
        "cat": ([x, r(2, 6)],),
        "col2im": (r(1, 8, 9), [4, 4], [2, 2], [1, 1], [0, 0], [1, 1]),
        "convolution": (image, filters, r(3), *convolution),
        "convolution_backward": (r(2, 3, 6, 6), image, filters, [3], *convolution, [True] * 3),
        "copy": (x, r(6)),
        "embedding": (x, rows),
        "embedding_dense_backward": (r(3, 6), rows, 4, -1, False),
        "empty_strided": ([3, 4], [1, 3], CPU),
        "expand": (x, [2, 4, 6]),
        "full": ([3, 4], 2.5, CPU),
        "gather": (x, 0, index),
        "grid_sampler_2d": (image, r(2, 3, 3, 2), 0, 0, False),
        "index.Tensor": (x, [rows]),
        "index_put": (x, [rows], r(3, 6), True),
        "index_select": (x, 0, rows),
        "masked_scatter": (x, x > 0, r(24)),
        "max_pool2d_with_indices_backward": (pooled, image, *pool, [1, 1], False, places),
        "mm": (x, r(6, 3)),
        "native_dropout": (torch.ones(40, 50), 0.3, True),
        "native_group_norm": (image, channels, channels, 2, 4, 36, 2, 1e-5),
        "native_group_norm_backward": (r(2, 4, 6, 6), image, *group_stats, channels, 2, 4, 36, 2, [True] * 3),
        "native_layer_norm": (x, [6], r(6), r(6), 1e-5),
        "native_layer_norm_backward": (r(4, 6), x, [6], *row_stats, x[0], x[1], [True] * 3),
        "permute": (line, [2, 0, 1]),
        "randperm": (50, CPU),
        "reflection_pad1d": (line, [1, 2]),
        "repeat": (x, [2, 3]),
        "scalar_tensor": (2.5, CPU),
        "scatter.src": (x, 0, distinct, r(3, 6)),
        "scatter.value": (x, 0, index, 2.5),
        "scatter_add": (x, 0, index, r(3, 6)),
        "scatter_reduce.two": (x, 0, index, r(3, 6), "amax"),
        "select.int": (x, 1, 2),
        "select_scatter": (x, channels, 1, 2),
        "slice.Tensor": (x, 1, 1, 5, 2),
        "slice_scatter": (x, r(4, 2), 1, 1, 5, 2),
        "split_with_sizes": (x, [1, 3]),
        "squeeze.dim": (volume, 0),
        "squeeze.dims": (volume, [0]),
        "upsample_bilinear2d.vec": (image, [9, 8], False, None),
        "upsample_nearest2d.vec": (image, [9, 8], None),
    }
