"""Compiles kernels for a known device that is not here. It uses Triton's private specializer."""

from typing import Any

from kernport.errors import KernelError
from kernport.runtime.binding import Binding


class OfflineSource:
    """A launch with the hints that the JIT would derive from its arguments, so that it gets the same code."""

    def __init__(self, binding: Binding, target: Any) -> None:
        import triton
        from triton.compiler import ASTSource, make_backend
        from triton.runtime.jit import create_function_from_signature

        function, backend = binding.function, make_backend(target)
        if not hasattr(function, "_pack_args"):
            raise KernelError(
                f"compiling for an absent device needs Triton 3.6 or newer, without TRITON_INTERPRET; "
                f"this is {triton.__version__}"
            )
        keywords = {**binding.scalars, **binding.options}
        specialize = create_function_from_signature(function.signature, function.params, backend)
        self._options, signature, constants, hints = function._pack_args(
            backend, keywords, *specialize(*binding.stand_ins(), **keywords)
        )
        self._source, self._target = ASTSource(function, signature, constants, hints), target
        self.key = self._source.hash(), self._options.hash()
        """Equal for launches that share a binary."""

    def compile(self) -> Any:
        """The caller holds the planning lock, so that no simulation has Triton's language patched."""
        import triton

        return triton.compile(self._source, self._target, vars(self._options))
