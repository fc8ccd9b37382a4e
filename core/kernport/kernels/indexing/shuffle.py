"""randperm, by the swap-or-not shuffle that its spec describes. Every element is independent."""

import triton
import triton.language as tl

from kernport.kernels.rows import all_tensors
from kernport.kernels.tiles import count_turns, pick_tile
from kernport.kernels.walks import WalkSchedule, bind_walk
from kernport.records import Bind, Config, Launch, Runner


@triton.jit(do_not_specialize=["n_tiles", "width", "n_rounds"])
def shuffle(
    keys_ptr: tl.tensor, y_ptr: tl.tensor, n_tiles: tl.tensor, width: tl.tensor, n_rounds: tl.tensor,
    FIRST_FACTOR: tl.constexpr, SECOND_FACTOR: tl.constexpr, BLOCK_N: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        offsets = pick_tile(trip, n_tiles, False, tl.int32) * BLOCK_N + tl.arange(0, BLOCK_N)
        card = offsets
        for i in range(n_rounds):
            key = tl.load(keys_ptr + i)
            partner = (key >> 31).to(tl.int32) - card
            partner = tl.where(partner < 0, partner + width, partner)
            coin = (tl.maximum(card, partner) ^ key.to(tl.int32)) * FIRST_FACTOR
            coin = (coin ^ ((coin >> 16) & 0xFFFF)) * SECOND_FACTOR
            card = tl.where(coin < 0, partner, card)
        tl.store(y_ptr + offsets, card, offsets < width)


class Shuffle(WalkSchedule):
    def default_block(self, launch: Launch) -> int:
        return 512

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        first, second = launch.scalars["factors"]
        arguments = {"width": launch.sizes["width"], "n_rounds": launch.tensor("keys").span}
        arguments |= {"FIRST_FACTOR": first, "SECOND_FACTOR": second}
        return bind_walk(launch, config, bind, shuffle, self.walk(launch), all_tensors(launch), arguments)
