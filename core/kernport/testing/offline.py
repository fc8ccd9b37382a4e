"""Launches through the installed Triton's own JIT, for a known device that is not here."""

import copy
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import Mock

from kernport.backends import caches
from kernport.backends.runtime import Runtime
from kernport.errors import KernelError
from kernport.launch import ahead
from kernport.launch.binding import Binding
from kernport.simulator.patches import restored


class OfflineSource:
    """What the JIT hands its compiler for a launch. It raises what the JIT does for one that it rejects.

    Only the driver is a stand-in. The compile is put off, so that many can run together.
    """

    def __init__(self, binding: Binding, runtime: Runtime) -> None:
        import triton.compiler
        from triton.runtime import driver

        self._runtime, function = runtime, _with_empty_caches(binding.function)
        absent = SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=runtime.compile_target,
        )
        options = runtime.launch_options(binding.options)
        with caches.lock, restored(driver, triton.compiler):
            ahead.finish()
            driver.set_active(absent)
            triton.compiler.compile = self._put_off
            function[binding.grid](*binding.stand_ins(), **binding.scalars, **options)
        self.key = self._source.hash(), repr(self._options)
        """Equal for launches that share a binary."""

    def _put_off(self, source: Any, target: Any, options: Mapping[str, Any]) -> Mock:
        self._source, self._options = source, options
        return Mock()  # the JIT goes on to check the grid and to launch this

    def compile(self) -> Any:
        """The caller holds the planning lock, so that no simulation has Triton's language patched."""
        return self._runtime.compile(self._source, self._options)


def _with_empty_caches(function: Any) -> Any:
    """A copy, so that the function keeps nothing of the absent device."""
    if not hasattr(function, "cache_key"):
        raise KernelError("compiling for an absent device does not work under TRITON_INTERPRET")
    function.cache_key  # noqa: B018 - computed once, for all copies
    fresh = copy.copy(function)
    fresh.device_caches = defaultdict(fresh.create_binder)
    fresh.cache, fresh.binder = defaultdict(dict), None  # Triton 3.2's
    return fresh


@contextmanager
def parsing_in_turn() -> Iterator[None]:
    """On Python 3.11, `ast.parse` can fail when threads overlap in it."""
    from triton.runtime.jit import JITFunction

    lock, parse = threading.RLock(), JITFunction.parse

    def parse_alone(function: Any) -> Any:
        with lock:
            return parse(function)

    with restored(JITFunction):
        JITFunction.parse = parse_alone
        yield
