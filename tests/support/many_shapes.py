"""Calls ops on 100,000 shapes. Prints the resident MiB after every 20,000, and the count of kept plans.

Without a GPU, every call is planned in full, and only its launches are left out.
"""

import gc
import json
import os
from functools import partial
from pathlib import Path

import torch

import kernport
from kernport import ops
from kernport.dispatch import execution
from kernport.planning import plan_cache, selection

SHAPES = 100_000

device = "cuda" if torch.cuda.is_available() else "cpu"
kernport.configure(strict=True, simulate="h100")
selection._load_simulated = lambda binding: lambda *tensors: None
execution.poisoning_allocator = lambda layout, device: partial(layout.empty, device)

pool, weight = torch.randn(SHAPES, 16, device=device), torch.randn(16, 16, device=device)
calls = [
    lambda x: ops.softmax(x, -1),
    lambda x: ops.rms_norm(x, (16,), weight[0]),
    lambda x: ops.kl_div(x, x, log_target=True),
    lambda x: ops.sum(x, 1),
    lambda x: ops.triu(x),
    lambda x: ops.mm(x, weight),
    lambda x: ops.upsample_nearest2d(x.view(-1, 1, 4, 4), (4, 4)),
]
resident_mib = []
for rows in range(1, SHAPES + 1):
    calls[rows % len(calls)](pool[:rows])
    if rows % (SHAPES // 5) == 0:
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        resident_mib.append(pages * os.sysconf("SC_PAGE_SIZE") / 2**20)
print(json.dumps([resident_mib, len(plan_cache.plans)]))
