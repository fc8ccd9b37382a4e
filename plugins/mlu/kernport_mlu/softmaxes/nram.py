"""The NRAM footprint of these kernels' tiles."""

from kernport import Config, Footprint, Launch


def tile_footprint(launch: Launch, config: Config, *, loops: bool) -> Footprint:
    """The vector unit computes from one fp32 tile into another, while the operands stay live.

    A pipelined loop also keeps one tile being loaded and one being stored.
    """
    elements, inputs = launch.tile_elements(config), len(launch.dtypes) - 1
    statistics = 6 * 4 * config.meta["BLOCK_ROWS"]
    return Footprint(
        held=4 * inputs * elements + statistics,
        temporary=8 * elements,
        loaded=sum(dtype.itemsize for dtype in launch.dtypes) * elements if loops else 0,
    )
