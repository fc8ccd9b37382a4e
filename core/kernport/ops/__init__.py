"""The ops, with PyTorch's names, signatures and results. Plugins' ops appear here too."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from kernport.errors import UnknownNameError
from kernport.ops.catalog import find_operator
from kernport.ops.class_losses import cross_entropy
from kernport.ops.divergences import jsd, kl_div
from kernport.ops.gated import geglu, swiglu
from kernport.ops.linear_class_losses import linear_cross_entropy
from kernport.ops.linear_divergences import linear_jsd
from kernport.ops.norms import add_rms_norm, layer_norm, rms_norm
from kernport.ops.rotary import rope
from kernport.ops.softmaxes import log_softmax, softmax

if TYPE_CHECKING:
    from kernport.ops.attention import scaled_dot_product_attention
    from kernport.ops.channel_norms import batch_norm, instance_norm, weight_norm
    from kernport.ops.convolution import conv2d
    from kernport.ops.indexing import (
        conj_physical,
        gather,
        index,
        index_add,
        index_put,
        index_select,
        kron,
        masked_fill,
        masked_select,
        nonzero,
        randperm,
        scatter,
        select_scatter,
        triu,
        vstack,
    )
    from kernport.ops.products import addmm, bmm, mm, mv, scaled_mm
    from kernport.ops.reductions import (
        all,
        amax,
        any,
        argmax,
        argmin,
        count_nonzero,
        max,
        mean,
        min,
        moe_sum,
        prod,
        sum,
        var_mean,
        vector_norm,
    )
    from kernport.ops.upsampling import upsample_bicubic2d_aa, upsample_nearest2d

__all__ = [
    "add_rms_norm",
    "addmm",
    "all",
    "amax",
    "any",
    "argmax",
    "argmin",
    "batch_norm",
    "bmm",
    "conj_physical",
    "conv2d",
    "count_nonzero",
    "cross_entropy",
    "gather",
    "geglu",
    "index",
    "index_add",
    "index_put",
    "index_select",
    "instance_norm",
    "jsd",
    "kl_div",
    "kron",
    "layer_norm",
    "linear_cross_entropy",
    "linear_jsd",
    "log_softmax",
    "masked_fill",
    "masked_select",
    "max",
    "mean",
    "min",
    "mm",
    "moe_sum",
    "mv",
    "nonzero",
    "prod",
    "randperm",
    "rms_norm",
    "rope",
    "scaled_dot_product_attention",
    "scaled_mm",
    "scatter",
    "select_scatter",
    "softmax",
    "sum",
    "swiglu",
    "triu",
    "upsample_bicubic2d_aa",
    "upsample_nearest2d",
    "var_mean",
    "vector_norm",
    "vstack",
    "weight_norm",
]


def __getattr__(name: str) -> Callable[..., Any]:
    if name.startswith("_"):  # tools probe modules for such names, which should not load the plugins
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        function = find_operator(name).function
    except UnknownNameError as error:
        raise AttributeError(str(error)) from None
    globals()[name] = function
    return function


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
