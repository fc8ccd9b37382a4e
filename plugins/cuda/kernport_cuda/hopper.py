"""The kernels that only sm_90 gets. They are sized for its matrix units, and most need its copy engine."""

import torch

from kernport import Kernel

_HALVES = (torch.float16, torch.bfloat16)
_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_PERSISTENT = "kernport_cuda.products:Persistent"


def old_triton() -> str | None:
    """Why a kernel with tensor descriptors cannot run here."""
    import triton  # listing the kernels must not

    is_old = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6)
    return "it needs Triton 3.6" if is_old else None


def _both_ways(op: str, name: str, forward: str, backward: str) -> list[Kernel]:
    return [
        Kernel(
            name=f"{op}{stage}_{name}", op=op, code=code, backward=bool(stage), dtypes=_HALVES, uses_dot=True
        )
        for stage, code in (("", forward), ("_backward", backward))
    ]


KERNELS = [
    *(
        Kernel(
            name=f"{op}_backward_fused_tail",
            op=op,
            code="kernport_cuda.linear_losses:FusedTail",
            backward=True,
        )
        for op in ("linear_cross_entropy", "linear_jsd")
    ),
    *(
        Kernel(name=f"{op}_persistent", op=op, code=_PERSISTENT, uses_dot=True)
        for op in ("addmm", "bmm", "mm")
    ),
    Kernel(name="scaled_mm_persistent", op="scaled_mm", code=_PERSISTENT, uses_dot=True, dtypes=_FLOAT8),
    *_both_ways("conv2d", "boxes", "kernport_cuda.convolution:Boxes", "kernport_cuda.convolution:Boxes"),
    *_both_ways(
        "scaled_dot_product_attention",
        "described",
        "kernport_cuda.attention:DescribedTiled",
        "kernport_cuda.attention:DescribedGradients",
    ),
]
