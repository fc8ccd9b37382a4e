"""Device time, peak memory and host cost."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from kernport.backends.runtime import Runtime
from kernport.bench.peers import IMPLEMENTATIONS, OURS, Function
from kernport.bench.results import Row, Timing
from kernport.errors import summarize
from kernport.records import FLOAT8_DTYPES, Benchmark, OpSpec, dtype_name, split_keywords
from kernport.records.op import results_of

_REPEATS = 15
_HOST_CALLS = 200
_COPY_BYTES = 2**30


class Bench:
    def __init__(self, device: torch.device, runtime: Runtime, peers: Sequence[str]) -> None:
        self._device, self._runtime, self._names = device, runtime, [OURS, *peers]
        source = torch.randn(_COPY_BYTES // 4, device=device)
        target = torch.empty_like(source)
        self.copy_bytes_per_second = (
            2 * _COPY_BYTES / runtime.device_time(lambda: target.copy_(source), _REPEATS)
        )

    def device_row(self, spec: OpSpec[..., Any], benchmark: Benchmark) -> Row:
        floor = None
        if spec.traffic:
            args, _ = split_keywords(example_arguments(spec, benchmark, torch.device("meta")))
            forward, backward = (1e6 * count / self.copy_bytes_per_second for count in spec.traffic(*args))
            floor = Timing(forward_us=forward, both_us=forward + backward)
        return self._row(spec, benchmark, self._device_timing, floor)

    def host_row(self, spec: OpSpec[..., Any], benchmark: Benchmark) -> Row:
        return self._row(spec, benchmark, self._host_timing, None)

    def _row(
        self,
        spec: OpSpec[..., Any],
        benchmark: Benchmark,
        measure: Callable[[Function, tuple[Any, ...]], Iterator[Timing]],
        floor: Timing | None,
    ) -> Row:
        timings, failures = {}, {}
        for name in self._names:
            # Fresh for each, because some peers overwrite their inputs.
            args, keywords = split_keywords(example_arguments(spec, benchmark, self._device))
            try:
                with IMPLEMENTATIONS[name](spec.name, args) as function:
                    if function:
                        function = partial(function, **keywords) if keywords else function
                        for so_far in measure(function, args):
                            timings[name] = so_far
            except Exception as error:
                if name == OURS:
                    raise
                failures[name] = summarize(error)
        return Row(
            op=spec.name,
            shape=benchmark.shape,
            dtype=dtype_name(benchmark.dtype),
            dim=benchmark.dim,
            variant=dict(benchmark.variant),
            timings=timings,
            floor=floor,
            failures=failures,
        )

    def _device_timing(self, function: Function, args: tuple[Any, ...]) -> Iterator[Timing]:
        forward_us = self._device_us(lambda: function(*args))
        yield Timing(forward_us=forward_us, both_us=None)  # kept if the backward fails
        both = forward_and_backward(function, args)
        yield Timing(forward_us=forward_us, both_us=self._device_us(both), peak_bytes=self._peak_bytes(both))

    def _device_us(self, call: Callable[[], object]) -> float:
        call()  # compiles
        return 1e6 * self._runtime.device_time(call, _REPEATS)

    def _peak_bytes(self, call: Callable[[], object]) -> int | None:
        module = self._runtime.module
        if not hasattr(module, "max_memory_allocated"):
            return None
        gc.collect()
        module.empty_cache()  # a cached block that is a little too large would count whole
        module.reset_peak_memory_stats()
        before = module.memory_allocated()
        call()
        return int(module.max_memory_allocated() - before)

    def _host_timing(self, function: Function, args: tuple[Any, ...]) -> Iterator[Timing]:
        detached = tree_map_only(torch.Tensor, torch.Tensor.detach, args)
        calls = (lambda: function(*detached), lambda: function(*args), forward_and_backward(function, args))
        no_grad_us, forward_us, both_us = map(self._wall_us, calls)
        yield Timing(no_grad_us=no_grad_us, forward_us=forward_us, both_us=both_us)

    def _wall_us(self, call: Callable[[], object]) -> float:
        call()
        times = []
        for _ in range(_REPEATS):
            self._runtime.module.synchronize()
            start = time.perf_counter()
            for _ in range(_HOST_CALLS):
                call()
            self._runtime.module.synchronize()
            times.append(time.perf_counter() - start)
        return 1e6 * statistics.median(times) / _HOST_CALLS


def example_arguments(spec: OpSpec[..., Any], benchmark: Benchmark, device: torch.device) -> tuple[Any, ...]:
    dtype = benchmark.dtype
    if dtype in FLOAT8_DTYPES:
        tensor = torch.randn(benchmark.shape, device=device).to(dtype)
    elif dtype.is_floating_point or dtype.is_complex:
        tensor = torch.randn(
            benchmark.shape, dtype=dtype, device=device, requires_grad=spec.is_differentiable
        )
    else:
        tensor = torch.randint(2, benchmark.shape, dtype=dtype, device=device)
    return spec.example(tensor, benchmark.dim, **benchmark.variant)


def forward_and_backward(function: Function, args: tuple[Any, ...]) -> Callable[[], object]:
    leaves = [arg for arg in tree_leaves(args) if isinstance(arg, torch.Tensor) and arg.requires_grad]
    if not leaves:
        return lambda: function(*args)
    upstream = [torch.randn_like(output) for output in results_of(function(*args)) if output.requires_grad]
    # Any results without a gradient, such as indices, come last.
    return lambda: torch.autograd.grad(results_of(function(*args))[: len(upstream)], leaves, upstream)
