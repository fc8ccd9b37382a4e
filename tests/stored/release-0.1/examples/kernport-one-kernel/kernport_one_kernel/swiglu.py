"""swiglu's forward for contiguous tensors that are a whole number of tiles, which need no mask."""

import triton
import triton.language as tl

from kernport import Bind, Config, Footprint, Launch, Runner, Schedule
from kernport.kernels.gated import share_and_slope
from kernport.kernels.rows import all_tensors, count_rows

_TILE = 1024


@triton.jit
def even_swiglu(gate_ptr: tl.tensor, up_ptr: tl.tensor, y_ptr: tl.tensor, TILE: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    gate = tl.load(gate_ptr + at).to(tl.float32)
    share, _ = share_and_slope(gate, "silu")
    tl.store(y_ptr + at, gate * share * tl.load(up_ptr + at).to(tl.float32))


class Even(Schedule):
    def cannot(self, launch: Launch) -> str | None:
        """swiglu shows contiguous tensors to its kernels as one long row."""
        if count_rows(launch) > 1 or launch.sizes["width"] % _TILE:
            return f"the tensors are not whole tiles of {_TILE} contiguous elements"
        return None

    def configs(self, launch: Launch) -> list[Config]:
        return [Config()]

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return (_TILE,)

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        return Footprint(held=8 * _TILE)

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        return bind(even_swiglu, (launch.sizes["width"] // _TILE,), all_tensors(launch), TILE=_TILE)
