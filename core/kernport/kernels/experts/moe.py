"""moe_experts as grouped GEMMs: two in the forward, and up to four in the backward."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from kernport.kernels.experts.combine import bind_combine
from kernport.kernels.experts.gemms import RaggedK, RaggedM
from kernport.kernels.experts.gradients import bind_bias_gradient, bind_gate_backward
from kernport.kernels.experts.groups import bounds_layout, tiles_layout
from kernport.kernels.experts.routing import bind_routing, row_vector
from kernport.kernels.experts.tiled import Grouped
from kernport.records import Bind, Config, Footprint, Launch, Runner, TensorInfo

_SKINNY_ROWS = 16
# What a scratchpad needs for each element of an accumulator. A split of adjacent columns pads every value.
_EPILOGUE_BYTES, _SPLIT_BYTES = 4, 24
_GATHER_BUFFERS = 2


def is_skinny(launch: Launch) -> bool:
    """Whether it is inference with so few rows for each expert that it only streams the weights."""
    is_inference = not (launch.kernel.backward or launch.tensors["h"])
    return is_inference and launch.sizes["rows"] <= _SKINNY_ROWS // 2 * launch.sizes["experts"]


def _rows_of(launch: Launch, size: str) -> TensorInfo:
    return TensorInfo.dense([launch.sizes["rows"], launch.sizes[size]], launch.dtypes[0])


class _Experts(Grouped):
    def footprint(self, launch: Launch, config: Config) -> Footprint:
        gemm, meta = super().footprint(launch, config), config.meta
        gathered = _GATHER_BUFFERS * meta["BLOCK_M"] * meta["BLOCK_K"] * launch.dtypes[0].itemsize
        splits = launch.scalars["INTERLEAVED"] and not launch.kernel.backward
        epilogue = (_SPLIT_BYTES if splits else _EPILOGUE_BYTES) * launch.tile_elements(config)
        further = launch.memory_model.footprint(held=0, live=0, intermediates=gathered + epilogue, loaded=0)
        return replace(gemm, temporary=gemm.temporary + further.temporary)


class Forward(_Experts):
    def configs(self, launch: Launch) -> list[Config]:
        (config,) = super().configs(launch)
        if not is_skinny(launch):
            return [config]
        # In float32, BLOCK_K sets the order of the sums, which stays that of training.
        block_k = config.meta["BLOCK_K"] if launch.dtypes[0].itemsize == 4 else 256
        return [self.with_tile(launch, _SKINNY_ROWS, 64, block_k)]

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        given, tiles = launch.tensors, tiles_layout(launch, config.meta["BLOCK_M"])
        activated, outputs = _rows_of(launch, "width"), _rows_of(launch, "hidden")
        up = RaggedM(
            a=launch.tensor("x"),
            sources=row_vector(launch),
            tiles=tiles,
            b=launch.tensor("gate_up").transposed,
            bias=given["gate_up_bias"],
            h=given["h"],
            y=activated,
            is_gated=True,
        )
        down = RaggedM(
            a=activated, tiles=tiles, b=launch.tensor("down").transposed, bias=given["down_bias"], y=outputs
        )
        route = bind_routing(launch, bind, config.meta["BLOCK_M"])
        project_up, project_down = (self.bind_ragged_m(launch, config, bind, gemm) for gemm in (up, down))
        combine = bind_combine(launch, bind, outputs, launch.tensor("weight"), launch.tensor("y"))
        new_activated, new_outputs = bind.allocator(activated), bind.allocator(outputs)

        def run(
            x: Tensor, gate_up: Tensor, down: Tensor, index: Tensor, weight: Tensor,
            gate_up_bias: Any, down_bias: Any, y: Tensor, h: Any, valid: Tensor,
        ) -> None:  # fmt: skip
            (_, sources, positions, bounds, tiles), activated = route(index, valid), new_activated()
            project_up(x, sources, tiles, gate_up, gate_up_bias, h, activated)
            project_down(activated, None, tiles, down, down_bias, None, outputs := new_outputs())
            combine(outputs, positions, bounds, weight, y)

        return run


class Backward(_Experts):
    """It sorts again, which takes microseconds, and leaves `h` as all that the forward saves."""

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        tiles = tiles_layout(launch, config.meta["BLOCK_M"])
        launch = _with_wide_gradients(launch)
        given = launch.tensors
        x, dy, h = (launch.tensor(name) for name in ("x", "dy", "h"))
        da, dx_rows = _rows_of(launch, "width"), _rows_of(launch, "hidden")
        needs_dh = any(given[name] for name in ("dx", "dgate_up", "dgate_up_bias"))
        down = RaggedM(a=dy, sources=row_vector(launch), tiles=tiles, b=launch.tensor("down"), y=da)
        up = RaggedM(a=h, tiles=tiles, b=launch.tensor("gate_up"), y=dx_rows)
        route = bind_routing(launch, bind, config.meta["BLOCK_M"])
        down_dgrad = self.bind_ragged_m(launch, config, bind, down)
        gate_backward = bind_gate_backward(launch, bind, da, h if needs_dh else None)
        ddown, dgate_up = given["ddown"], given["dgate_up"]
        down_wgrad = ddown and self._bind_wgrad(launch, config, bind, dy, da, ddown)
        up_wgrad = dgate_up and self._bind_wgrad(launch, config, bind, x, h, dgate_up.transposed)
        up_dgrad = given["dx"] and self.bind_ragged_m(launch, config, bind, up)
        combine = given["dx"] and bind_combine(launch, bind, dx_rows, None, launch.tensor("dx"))
        up_bias_sum, down_bias_sum = (
            given[name] and bind_bias_gradient(launch, bind, rows, launch.tensor(name), gathers=rows is dy)
            for name, rows in (("dgate_up_bias", h), ("ddown_bias", dy))
        )
        new_da, new_dx_rows = _scratch(launch, bind, da), _scratch(launch, bind, dx_rows)
        new_dh = None if launch.scalars["OVERWRITE"] else bind.allocator(h)

        def run(
            dy: Tensor, x: Tensor, gate_up: Tensor, down: Tensor, index: Tensor, weight: Tensor,
            gate_up_bias: Any, down_bias: Any, h: Tensor,
            dx: Any, dgate_up: Any, ddown: Any, dweight: Any, dgate_up_bias: Any, ddown_bias: Any,
            dwide_gate_up: Any, dwide_down: Any,
        ) -> None:  # fmt: skip
            dgate_up = dwide_gate_up if dgate_up is None else dgate_up
            ddown = dwide_down if ddown is None else ddown
            order, sources, positions, bounds, tiles = route(index, None)
            da, dh = new_da(dgate_up), (new_dh() if new_dh else h) if needs_dh else None
            down_dgrad(dy, sources, tiles, down, None, None, da)
            gate_backward(
                da, h, order, bounds, index, weight, dy, down_bias, da if down_wgrad else None, dh, dweight
            )
            if down_wgrad:
                down_wgrad(dy, sources, da, bounds, ddown)
            del da
            if down_bias_sum:
                down_bias_sum(dy, order, weight, bounds, ddown_bias)
            if up_bias_sum:
                up_bias_sum(dh, None, None, bounds, dgate_up_bias)
            if up_dgrad and combine:
                up_dgrad(dh, None, tiles, gate_up, None, None, dx_rows := new_dx_rows(dgate_up))
                combine(dx_rows, positions, bounds, None, dx)
            if up_wgrad:
                up_wgrad(x, sources, dh, bounds, dgate_up)

        return run

    def _bind_wgrad(
        self, launch: Launch, config: Config, bind: Bind, tokens: TensorInfo, rows: TensorInfo, y: TensorInfo
    ) -> Runner:
        """The gathered operand comes first: its side of a tile is the shorter, and has fewer addresses."""
        gemm = RaggedK(a=tokens, sources=row_vector(launch), b=rows, bounds=bounds_layout(launch), y=y)
        return self.bind_ragged_k(launch, config, bind, gemm)


def _with_wide_gradients(launch: Launch) -> Launch:
    """A weight's gradient has one name, whatever its dtype."""
    given = launch.tensors
    weights = {f"d{name}": given[f"d{name}"] or given[f"dwide_{name}"] for name in ("gate_up", "down")}
    return replace(launch, tensors={**given, **weights})


def _scratch(launch: Launch, bind: Bind, layout: TensorInfo) -> Callable[[Any], Any]:
    """A function of the gradient of `gate_up`. That is written last, so until then it serves as scratch."""
    gradient = launch.tensors["dgate_up"]
    if gradient and gradient.dtype == layout.dtype and gradient.span >= layout.span:
        return lambda gradient: gradient
    allocate = bind.allocator(layout)
    return lambda _: allocate()
