"""Compiles kernels for a known device that is not here. It uses Triton's private specializer."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from kernport.errors import KernelError
from kernport.runtime.binding import Binding
from kernport.runtime.launcher import triton_release
from kernport.runtime.patches import restored
from kernport.runtime.plumbing import Runtime


class OfflineSource:
    """A launch with the hints that the JIT would derive from its arguments, so that it gets the same code."""

    def __init__(self, binding: Binding, runtime: Runtime) -> None:
        import triton
        from triton.compiler import ASTSource, make_backend
        from triton.runtime.jit import create_function_from_signature

        function, backend = binding.function, make_backend(runtime.compile_target())
        is_old = triton_release() == (3, 2)
        if not hasattr(function, "create_binder" if is_old else "_pack_args"):
            raise KernelError(
                f"compiling for an absent device needs Triton 3.2, or 3.6 or newer, without "
                f"TRITON_INTERPRET; this is {triton.__version__}"
            )
        keywords = {**binding.scalars, **runtime.launch_options(binding.options)}
        specialize = create_function_from_signature(function.signature, function.params, backend)
        specialized = specialize(*binding.stand_ins(), **keywords)
        if is_old:
            self._options, *described = _pack_for_3_2(function, backend, keywords, *specialized[:2])
        else:
            self._options, *described = function._pack_args(backend, keywords, *specialized)
        self._source, self._runtime = ASTSource(function, *described), runtime
        self.key = self._source.hash(), self._options.hash()
        """Equal for launches that share a binary."""

    def compile(self) -> Any:
        """The caller holds the planning lock, so that no simulation has Triton's language patched."""
        return self._runtime.compile(self._source, vars(self._options))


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


def _pack_for_3_2(
    function: Any, backend: Any, keywords: Mapping[str, Any], values: Mapping[str, Any], types: list[str]
) -> tuple[Any, ...]:
    """The options, signature, constants and hints, which this release works out only inside a launch."""
    hints = backend.get_attrs_descriptor(function.params, tuple(values.values()))
    variable = [parameter.name for parameter in function.params if not parameter.is_constexpr]
    signature = {
        name: "*i8" if values[name] is None else kind for name, kind in zip(variable, types, strict=False)
    }
    constants = {
        parameter.name: values[parameter.name]
        for parameter in function.params
        if parameter.is_constexpr or parameter.num in hints.get_constants() or values[parameter.name] is None
    }
    return backend.parse_options(dict(keywords)), signature, constants, hints
