"""Times a kernel's candidates on the real device, on copies of the call's tensors."""

from __future__ import annotations

import hashlib
import inspect
import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from kernport.backends.ownership import Ownership
from kernport.backends.scope import without_autotuning
from kernport.errors import summarize
from kernport.launch.allocation import counted_allocator
from kernport.launch.binding import Prepare, list_bindings
from kernport.planning.candidates import Candidates
from kernport.planning.plan import MEMORY_ERRORS, kernel_error
from kernport.records import Config, Launch, Problem, TensorInfo, Tensors
from kernport.records.tensor import ALIGNMENT_BYTES
from kernport.tuning.autotuner import Autotuner, Tuning

_REPEATS = 9
_logger = logging.getLogger("kernport")


class Autotuning:
    """For one call. Without its `tensors`, or during graph capture, it only recalls earlier results."""

    def __init__(
        self,
        ownership: Ownership,
        problem: Problem,
        device: torch.device,
        tensors: Tensors | None,
        prepare: Prepare,
    ) -> None:
        self._ownership, self._problem, self._device = ownership, problem, device
        self._tensors, self._prepare = tensors, prepare
        self._runtime = ownership.runtime()
        self.postponed = False
        """Whether a later call should try again."""

    def settle(self, backend: str, choice: Candidates, configs: Sequence[Config]) -> Tuning | None:
        import triton

        launch, candidates = choice.launch, list(dict.fromkeys([*configs, *choice.alternatives(configs[0])]))
        if len(candidates) == 1:
            return None
        autotuner = Autotuner(launch, candidates, self._source_digest(launch, configs), triton.__version__)
        if (tuning := autotuner.load_cached()) or self._tensors is None:
            return tuning
        with self._runtime.device_guard(self._device.index or 0):
            if self._runtime.is_capturing():
                self.postponed = True
                return None
            try:
                # With no operator library, the copies and the cache flush are ops too, and would be tuned.
                with without_autotuning():
                    named = dict(zip(self._problem.tensors, self._copies(self._tensors), strict=True))
                    copies = tuple(named[name] for name in launch.tensors)
                    return autotuner.run(partial(self._time, backend, launch, configs, copies))
            except MEMORY_ERRORS:
                _logger.warning("Kernport has too little memory to tune %s.", launch.kernel.name)
                return None

    def _source_digest(self, launch: Launch, configs: Sequence[Config]) -> str:
        """Of the kernel's Triton functions and all that they call. Nothing is compiled for it."""
        for config in configs:
            try:
                functions = [binding.function for binding in list_bindings(launch, config)]
            except Exception as error:
                if not self._ownership.does_not_fit(error):
                    raise
            else:
                return hashlib.sha256("".join(map(_source, functions)).encode()).hexdigest()
        return ""

    def _time(
        self, backend: str, launch: Launch, listed: Sequence[Config], copies: Tensors, config: Config
    ) -> float | None:
        try:
            runner, _ = self._prepare(launch, config)
        except Exception as error:
            # A neighbour is only our guess at a config, so it is no fault of the kernel's to refuse one.
            if config in listed and not self._ownership.does_not_fit(error):
                raise kernel_error(backend, launch.kernel, config, error) from error
            _logger.info("%s cannot run with %s: %s", launch.kernel.name, config, summarize(error))
            return None
        call = partial(runner, *copies)
        try:
            call()
            seconds = self._runtime.device_time(call, _REPEATS)
        except MEMORY_ERRORS:
            raise
        except Exception as error:
            raise kernel_error(backend, launch.kernel, config, error) from error
        _logger.info("%s takes %.1f us with %s", launch.kernel.name, 1e6 * seconds, config)
        return seconds

    def _copies(self, tensors: Tensors) -> Tensors:
        """Fresh outputs, and inputs too, because a kernel may be allowed to write to one."""
        problem = self._problem
        inputs = [
            None if tensor is None else _exact_copy(tensor.contiguous() if name in problem.copied else tensor)
            for name, tensor in zip(problem.tensors, tensors, strict=False)
        ]
        if problem.counted:
            return (*inputs, counted_allocator(problem.counted, self._device, self._runtime.allocator))
        return (*inputs, *(output and output.empty(self._device) for output in problem.outputs))


def _exact_copy(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides, gaps, overlaps and alignment, which the compiled kernel relies on."""
    span = TensorInfo.of(tensor).span
    lead = tensor.data_ptr() % ALIGNMENT_BYTES // tensor.element_size()
    storage = tensor.new_empty(lead + span)
    storage[lead:] = tensor.detach().as_strided((span,), (1,))
    return storage.as_strided(tensor.shape, tensor.stride(), lead)


def _source(function: Any) -> str:
    # Under TRITON_INTERPRET a function has no key.
    return getattr(function, "cache_key", None) or inspect.getsource(function.fn)
