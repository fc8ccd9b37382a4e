"""A Triton kernel of your own, with no `if is_hip()`: the backend chooses its tile and its warps.

It runs on this machine's accelerator, if there is one, and then on the simulated devices that you name:

    python examples/own_kernel.py mi300x mlu590
"""

import sys

import torch
import triton
import triton.language as tl

import kernport


@kernport.portable(axes={"BLOCK_N": "width"}, loops=True)
@triton.jit
def clip_rows(
    x_ptr: tl.tensor, y_ptr: tl.tensor, n_rows: tl.tensor, width: tl.tensor, most: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Scales each row down until its norm is at most `most`."""
    for row in range(tl.program_id(0), n_rows, tl.num_programs(0)):
        start = tl.cast(row, tl.int64) * width
        squares = tl.zeros([BLOCK_N], tl.float32)
        for first in range(0, width, BLOCK_N):
            cols = first + tl.arange(0, BLOCK_N)
            x = tl.load(x_ptr + start + cols, cols < width, 0.0).to(tl.float32)
            squares += x * x
        scale = most / tl.maximum(tl.sqrt(tl.sum(squares)), most)
        for first in range(0, width, BLOCK_N):
            cols = first + tl.arange(0, BLOCK_N)
            tl.store(y_ptr + start + cols, scale * tl.load(x_ptr + start + cols, cols < width), cols < width)


def clip_and_compare(device: torch.device) -> str:
    x = torch.randn(6, 50_000, device=device) * torch.logspace(-4, 1, 6, device=device)[:, None]
    y = torch.empty_like(x)
    plan = clip_rows[(len(x),)](x, y, *x.shape, 1.0)
    torch.testing.assert_close(y, x / x.norm(dim=1, keepdim=True).clamp(min=1.0))
    return f"backend {plan.backend}, {plan.config}: matches PyTorch"


def main() -> None:
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        print(f"{accelerator}: {clip_and_compare(accelerator)}")
    for name in sys.argv[1:] or [
        name for info in kernport.list_backends() for name in info.known_devices[:1]
    ]:
        with kernport.simulate(name):
            print(f"{name} (simulated): {clip_and_compare(torch.device('cpu'))}")


if __name__ == "__main__":
    main()
