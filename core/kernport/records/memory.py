"""Where a device keeps a program's tiles. Kernels ask this, and never who made the device."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """One program's on-chip bytes, by the kernel's own account."""

    held: int
    """Alive across a reduction or a whole loop; a GPU keeps these in registers."""
    temporary: int = 0
    """Intermediate tiles, for a device that does not compute in place."""
    loaded: int = 0
    """Moved in one iteration of the kernel's loop; each further pipeline stage buffers as much."""


@dataclass(frozen=True, kw_only=True)
class MemoryModel(ABC):
    """What a tile costs, and how many programs to launch. A profile has `Threads` or a `Scratchpad`."""

    has_threads: ClassVar[bool]
    """Whether threads each address their own elements. If not, tiles move as whole rectangles."""
    grid_cap: ClassVar[int]
    """The default `PROGRAMS_PER_CORE` of a kernel with a grid-stride loop; 0 is one program a tile."""

    @abstractmethod
    def footprint(
        self, *, held: int, live: int, intermediates: int, loaded: int, staged: int = 0, stored: int = 0
    ) -> Footprint:
        """A tile's cost, from these counts of bytes.

        held: alive across a reduction or a whole loop.
        live: the temporaries, if elements are computed one after the other.
        intermediates: the temporaries, if each step of the arithmetic makes a whole tile.
        loaded, stored: moved in one iteration of the kernel's loop.
        staged: operands that threads would stream past, such as a weight, or an input in float32.
        """

    @abstractmethod
    def programs(self, cores: int, per_core: int) -> int:
        """How many fill the device, if a core that hides latency by switching programs wants `per_core`."""

    @abstractmethod
    def occupancy(self, program_bytes: int) -> int:
        """How many programs of this size one core runs at once; at least 1."""

    @abstractmethod
    def accumulator_elements(self, *, operands_in_registers: bool) -> int:
        """The largest float32 accumulator of a matmul's tile."""


@dataclass(frozen=True, kw_only=True)
class Threads(MemoryModel):
    """SIMT, as on a GPU: tiles lie in threads' registers, and pipelined loads in shared memory."""

    register_bytes: int
    has_threads = True
    grid_cap = 0  # the hardware's scheduler balances the load

    def footprint(
        self, *, held: int, live: int, intermediates: int, loaded: int, staged: int = 0, stored: int = 0
    ) -> Footprint:
        return Footprint(held=held, temporary=live, loaded=loaded)

    def programs(self, cores: int, per_core: int) -> int:
        return cores * per_core

    def occupancy(self, program_bytes: int) -> int:
        return max(1, self.register_bytes // program_bytes)

    def accumulator_elements(self, *, operands_in_registers: bool) -> int:
        return self.register_bytes // (4 if operands_in_registers else 2) // 4


@dataclass(frozen=True, kw_only=True)
class Scratchpad(MemoryModel):
    """As on an NPU: a core runs one program, which copies whole tiles in and out of its local memory."""

    budget_bytes: int
    has_threads = False
    grid_cap = 1

    def footprint(
        self, *, held: int, live: int, intermediates: int, loaded: int, staged: int = 0, stored: int = 0
    ) -> Footprint:
        return Footprint(held=held + staged, temporary=intermediates, loaded=loaded + stored)

    def programs(self, cores: int, per_core: int) -> int:
        return cores

    def occupancy(self, program_bytes: int) -> int:
        return 1

    def accumulator_elements(self, *, operands_in_registers: bool) -> int:
        return self.budget_bytes // 3 // 4  # both operands lie beside it
