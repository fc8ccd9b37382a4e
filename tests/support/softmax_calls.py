"""A softmax call for each of the CUDA backend's schedules, on an H100."""

import torch

BF16, F32 = torch.bfloat16, torch.float32
EVERY_SCHEDULE = [
    ("short", (5000, 197), -1, BF16),
    ("multi_row", (5000, 128), -1, BF16),
    ("multi_row", (12, 1024, 512), 1, BF16),
    ("multi_row", (3, 1000, 1000), 1, BF16),
    ("resident", (300, 4099), -1, BF16),
    ("resident", (300, 20000), -1, F32),
    ("resident", (200, 50257), -1, torch.float16),
    ("resident", (140, 90001), -1, BF16),
    ("cooperative", (140, 160001), -1, F32),
    ("split", (3, 262144), -1, BF16),
    ("looped", (10, 3000, 500), 1, BF16),
]


def step(function, x, dim, upstream):
    y = function(x, dim)
    return y, torch.autograd.grad(y, x, upstream)[0]
