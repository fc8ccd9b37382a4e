"""The default for ops that vendors' libraries are tuned for: matmul, attention and convolution."""

from collections.abc import Iterable
from dataclasses import replace

from kernport.records.kernel import Kernel


class Untimed(str):
    """As `library_is_faster`, it holds only on a device that has a kernel for one of the `aten` ops."""

    aten: tuple[str, ...]


def library_by_default(kernels: Iterable[Kernel], *aten: str) -> list[Kernel]:
    """Until a plugin that has timed them gives a verdict of its own. A backward follows its forward."""
    verdict = Untimed("presumably, because nobody has timed this kernel on such hardware")
    verdict.aten = aten
    return [
        kernel if kernel.backward else replace(kernel, library_is_faster=verdict, seldom_faster=True)
        for kernel in kernels
    ]
