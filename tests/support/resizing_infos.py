"""PyTorch's samples for `F.interpolate` and its kin, as calls of the two resizing ops."""

import copy
import inspect

import kernport

OPS = {
    "upsample_nearest2d": {("nn.functional.interpolate", "nearest"), ("nn.functional.upsample_nearest", "")},
    "upsample_bicubic2d_aa": {("nn.functional.interpolate", "bicubic"), ("_upsample_bilinear2d_aa", "")},
}


def adapted(op, op_db):
    return [_adapted(op, info) for info in op_db if (info.name, info.variant_test_name) in OPS[op]]


def _adapted(op, info):
    def samples(_, device, dtype, requires_grad, **options):
        for sample in info.sample_inputs(device, dtype, requires_grad):
            if sample.input.dim() == 4:
                sample.args, sample.kwargs = _arguments(op, sample), {}
                yield sample

    ours = copy.copy(info)
    ours.op = inspect.unwrap(kernport.get_op(op).spec.reference)
    ours.sample_inputs_func, ours.error_inputs_func = samples, None
    return ours


def _arguments(op, sample):
    named = dict(zip(("size", "align_corners"), sample.args, strict=False)) | sample.kwargs
    size = _pair(named.get("size", named.get("output_size")))
    factors = _pair(named.get("scale_factor", named.get("scale_factors")))
    scales = factors or (named.get("scales_h"), named.get("scales_w"))
    size = size or [int(side * scale) for side, scale in zip(sample.input.shape[2:], scales, strict=True)]
    flags = [bool(named.get("align_corners"))] if op == "upsample_bicubic2d_aa" else []
    return size, *flags, *((None, None) if named.get("recompute_scale_factor") else scales)


def _pair(value):
    return (value, value) if isinstance(value, int | float) else value
