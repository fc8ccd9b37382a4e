"""Times the host's part of a warm launch, with `kernport.portable` and without. It needs a GPU."""

import statistics
from collections.abc import Callable

import torch
import triton
import triton.language as tl

import kernport
from turns import seconds

ROUNDS, LAUNCHES = 11, 2000


@kernport.portable(axes={"BLOCK": "count"})
@triton.jit
def scale(
    x_ptr: tl.tensor, y_ptr: tl.tensor, count: tl.tensor, factor: tl.tensor, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, factor * tl.load(x_ptr + at, at < count), at < count)


def grid(meta: dict[str, int]) -> tuple[int]:
    return (kernport.ceil_div(meta["count"], meta["BLOCK"]),)


def main() -> None:
    x, y = torch.randn(2, 4096, device="cuda")
    launches: dict[str, Callable[[], object]] = {
        "kernport.portable": lambda: scale[grid](x, y, 4096, 2.0),
        "Triton": lambda: scale.function[grid](x, y, 4096, 2.0, BLOCK=1024),
    }
    rounds = [[seconds(launch, LAUNCHES) for launch in launches.values()] for _ in range(1 + ROUNDS)]
    for name, times in zip(launches, zip(*rounds[1:], strict=True), strict=True):
        print(f"{name}: {1e6 * statistics.median(times) / LAUNCHES:.1f} us a launch")


if __name__ == "__main__":
    main()
