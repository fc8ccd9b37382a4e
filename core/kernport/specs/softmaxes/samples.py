"""The inputs on which every backend's softmax and log_softmax are checked."""

import math

import torch

from kernport.records import ErrorSample, MakeTensor, Sample


def _special_values(make: MakeTensor, width: int) -> torch.Tensor:
    rows = make(7, width)
    rows[0, : width - 2] = -math.inf  # whole tiles without a finite value
    rows[1] = -math.inf
    rows[2, width // 2] = math.inf
    rows[3, -1] = math.nan
    rows[4] = torch.finfo(rows.dtype).min
    rows[5] += 1000  # overflows unless the row max is subtracted
    rows[6] -= 1000  # a padding of 0 would be the maximum
    return rows


def _rising(make: MakeTensor, rows: int, width: int) -> torch.Tensor:
    """Every tile raises the running maximum."""
    values = make(rows, width)
    return values + torch.linspace(0, 12, width, device=values.device, dtype=values.dtype)


def _plateaus(make: MakeTensor) -> torch.Tensor:
    """One maximum per row, then equal terms, whose rounding errors in a 16-bit sum never cancel."""
    rows = 0 * make(4, 4000) - make().new_tensor([[0.3], [3], [7], [9]])
    rows[:, 0] = 0
    return rows


SAMPLES = (
    Sample(name="0-d", arguments=lambda make: (make(), 0)),
    Sample(name="no rows", arguments=lambda make: (make(0, 8), -1)),
    Sample(name="no columns", arguments=lambda make: (make(3, 0), -1)),
    Sample(name="one column", arguments=lambda make: (make(5, 1), 1)),
    Sample(name="short rows", arguments=lambda make: (make(37, 50), -1)),
    Sample(name="short odd rows", arguments=lambda make: (make(1061, 21), -1)),
    Sample(name="short even rows", arguments=lambda make: (make(2, 531, 12)[:, 1:], -1)),
    Sample(name="short aligned rows", arguments=lambda make: (make(37, 64), -1)),
    Sample(name="aligned rows", arguments=lambda make: (make(3, 1024), -1), upstream="broadcast"),
    Sample(name="odd rows", arguments=lambda make: (make(5, 1027), -1)),
    Sample(name="one tile", arguments=lambda make: (make(2, 4096), -1)),
    Sample(name="plateaus", arguments=lambda make: (_plateaus(make), -1)),
    Sample(name="long rows", arguments=lambda make: (make(9, 9000), -1)),
    Sample(name="wide rows", arguments=lambda make: (_rising(make, 2, 50001), -1)),
    Sample(name="rows of 30000", arguments=lambda make: (_rising(make, 2, 30000), -1)),
    Sample(
        name="wide strided rows", arguments=lambda make: (make(3, 70002)[:, ::2], -1), upstream="broadcast"
    ),
    Sample(name="strided rows", arguments=lambda make: (make(3, 6000)[:, ::2], -1)),
    Sample(name="column slice", arguments=lambda make: (make(3, 3001)[:, :3000], -1), upstream="strided"),
    Sample(name="very wide row", arguments=lambda make: (_rising(make, 1, 70000), -1)),
    Sample(name="very wide rows", arguments=lambda make: (make(3, 65552), -1)),
    # Their sum of exp is beyond float16's range, and adding one more is lost in bfloat16.
    Sample(name="equal logits", arguments=lambda make: (0 * make(1, 65537), -1)),
    Sample(name="first dim", arguments=lambda make: (make(19, 70), 0)),
    Sample(name="middle dim", arguments=lambda make: (make(3, 130, 40), 1), upstream="transposed"),
    Sample(name="long middle dim", arguments=lambda make: (make(3, 2100, 9), -2)),
    Sample(name="many groups", arguments=lambda make: (make(7, 20, 70), 1)),
    Sample(name="many long groups", arguments=lambda make: (make(5, 700, 6), 1), upstream="broadcast"),
    Sample(name="transposed", arguments=lambda make: (make(70, 33).t(), -1), upstream="transposed"),
    Sample(name="sliced batch", arguments=lambda make: (make(2, 3, 1000)[:, :-1], -1)),
    Sample(
        name="storage offset",
        arguments=lambda make: (make(3 * 1280 + 1)[1:].view(3, 1280), -1),
        upstream="transposed",
    ),
    Sample(name="broadcast input", arguments=lambda make: (make(1, 600).expand(3, 600), -1)),
    Sample(name="scattered strides", arguments=lambda make: (make(3, 4, 5, 6).permute(2, 1, 0, 3), -1)),
    Sample(name="to float32", arguments=lambda make: (make(3, 1500), -1, torch.float32)),
    Sample(name="to float16", arguments=lambda make: (make(3, 200), -1, torch.float16)),
    Sample(name="underflow", arguments=lambda make: (make(1).new_tensor([0, -200, -1e4]), 0)),
    Sample(name="special values", arguments=lambda make: (_special_values(make, 45), -1)),
    Sample(name="wide special values", arguments=lambda make: (_special_values(make, 33001), -1)),
    Sample(name="special columns", arguments=lambda make: (_special_values(make, 9000).t().contiguous(), 0)),
)

ERROR_SAMPLES = (
    ErrorSample(name="dim too high", arguments=lambda make: (make(2, 3), 2)),
    ErrorSample(name="dim too low", arguments=lambda make: (make(2, 3), -3)),
    ErrorSample(name="float dim", arguments=lambda make: (make(2, 3), 1.0)),
    ErrorSample(name="integer input", arguments=lambda make: (make(2, 3).long(), 1)),
    ErrorSample(name="integer dtype", arguments=lambda make: (make(2, 3), 1, torch.int32)),
    ErrorSample(name="dtype as a string", arguments=lambda make: (make(2, 3), 1, "float32")),
)
