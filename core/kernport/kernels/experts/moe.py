"""moe_experts as grouped GEMMs: two in the forward, and up to four in the backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernport.kernels.experts.combine import bind_bias_gradient, bind_combine, bind_routing_gradient
from kernport.kernels.experts.gemms import RaggedK, RaggedM, transposed
from kernport.kernels.experts.groups import bounds_layout, tiles_layout
from kernport.kernels.experts.routing import bind_routing, row_vector
from kernport.kernels.experts.tiled import Grouped
from kernport.kernels.matmul.operands import is_transposed
from kernport.records import Bind, Config, Launch, Runner, TensorInfo
from kernport.tuning.sizes import ceil_div

_SKINNY_ROWS = 16


def is_skinny(launch: Launch) -> bool:
    """Whether it is inference with so few rows for each expert that it only streams the weights."""
    is_inference = not (launch.kernel.backward or launch.tensors["h"])
    return is_inference and launch.sizes["rows"] <= _SKINNY_ROWS // 2 * launch.sizes["experts"]


def _rows_of(launch: Launch, size: str) -> TensorInfo:
    return TensorInfo.dense([launch.sizes["rows"], launch.sizes[size]], launch.dtypes[0])


class Forward(Grouped):
    def configs(self, launch: Launch) -> list[Config]:
        if is_skinny(launch):
            return [self.with_tile(launch, _SKINNY_ROWS, 64, 256 // launch.dtypes[0].itemsize)]
        return super().configs(launch)

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        given, block_m = launch.tensors, config.meta["BLOCK_M"]
        tiles, activated, outputs = (
            tiles_layout(launch, block_m),
            _rows_of(launch, "width"),
            _rows_of(launch, "hidden"),
        )
        up = RaggedM(
            a=launch.tensor("x"),
            sources=row_vector(launch),
            tiles=tiles,
            b=transposed(launch.tensor("gate_up")),
            bias=given["gate_up_bias"],
            h=given["h"],
            y=activated,
            epilogue="gate",
        )
        down = RaggedM(
            a=activated, tiles=tiles, b=transposed(launch.tensor("down")), bias=given["down_bias"], y=outputs
        )
        route = bind_routing(launch, bind, block_m, one_chunk=is_skinny(launch))
        project_up, project_down = (self.bind_ragged_m(launch, config, bind, gemm) for gemm in (up, down))
        combine = bind_combine(launch, bind, outputs, launch.tensor("weight"), launch.tensor("y"))
        new_activated, new_outputs = bind.allocator(activated), bind.allocator(outputs)

        def run(
            x: Tensor, gate_up: Tensor, down: Tensor, index: Tensor, weight: Tensor,
            gate_up_bias: Any, down_bias: Any, y: Tensor, h: Any, valid: Tensor,
        ) -> None:  # fmt: skip
            routing, activated = route(index, weight, valid), new_activated()
            project_up(
                x, routing.sources, routing.tiles, gate_up, gate_up_bias, None, h, activated, None, None
            )
            outputs = new_outputs()
            project_down(activated, None, routing.tiles, down, down_bias, None, None, outputs, None, None)
            combine(outputs, routing.positions, weight, y)

        return run


class Backward(Grouped):
    """It sorts again, which costs less than a percent, and leaves `h` as all that the forward saves."""

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        given, block_m = launch.tensors, config.meta["BLOCK_M"]
        dy, h, tiles = launch.tensor("dy"), launch.tensor("h"), tiles_layout(launch, block_m)
        shares = ceil_div(launch.sizes["width"], self.block_n(launch, config, "gate_backward"))
        through_gate = RaggedM(
            a=dy,
            sources=row_vector(launch),
            tiles=tiles,
            b=launch.tensor("down"),
            row_weights=row_vector(launch, torch.float32),
            h=h,
            y=given["ddown"] and _rows_of(launch, "width"),
            dh=(given["dx"] or given["dgate_up"] or given["dgate_up_bias"]) and h,
            dots=given["dweight"] and TensorInfo.dense([shares, launch.sizes["rows"]], torch.float32),
            epilogue="gate_backward",
        )
        activated, dots, dx_rows = (
            through_gate.y,
            through_gate.dots,
            given["dx"] and _rows_of(launch, "hidden"),
        )
        route = bind_routing(launch, bind, block_m, one_chunk=False)
        gate_dgrad = self.bind_ragged_m(launch, config, bind, through_gate)
        routing_gradient = dots and bind_routing_gradient(launch, bind, dots)
        down_wgrad = activated and self._bind_wgrad(launch, config, bind, "ddown", dy, activated)
        up_wgrad = given["dgate_up"] and self._bind_wgrad(
            launch, config, bind, "dgate_up", launch.tensor("x"), h
        )
        up_dgrad = dx_rows and self.bind_ragged_m(
            launch, config, bind, RaggedM(a=h, tiles=tiles, b=launch.tensor("gate_up"), y=dx_rows)
        )
        combine = dx_rows and bind_combine(launch, bind, dx_rows, None, launch.tensor("dx"))
        up_bias_sum, down_bias_sum = (
            given[name] and bind_bias_gradient(launch, bind, rows, launch.tensor(name), gathers=rows is dy)
            for name, rows in (("dgate_up_bias", h), ("ddown_bias", dy))
        )
        new_activated, new_dx_rows = (_scratch(launch, bind, each) for each in (activated, dx_rows))
        new_dots = dots and bind.allocator(dots)
        needs_dh, new_dh = bool(through_gate.dh), not launch.scalars["OVERWRITE"] and bind.allocator(h)

        def run(
            dy: Tensor, x: Tensor, gate_up: Tensor, down: Tensor, index: Tensor, weight: Tensor,
            gate_up_bias: Any, down_bias: Any, h: Tensor,
            dx: Any, dgate_up: Any, ddown: Any, dweight: Any, dgate_up_bias: Any, ddown_bias: Any,
        ) -> None:  # fmt: skip
            sources, positions, row_weights, bounds, tiles = route(index, weight, None)
            activated, dots = new_activated(dgate_up), new_dots() if new_dots else None
            dh = (new_dh() if new_dh else h) if needs_dh else None
            gate_dgrad(dy, sources, tiles, down, None, row_weights, h, activated, dh, dots)
            if down_wgrad:
                down_wgrad(dy, sources, activated, bounds, ddown)
            del activated
            if routing_gradient:
                routing_gradient(dots, positions, index, dy, down_bias, dweight)
            if down_bias_sum:
                down_bias_sum(dy, sources, row_weights, bounds, ddown_bias)
            if up_bias_sum:
                up_bias_sum(dh, None, None, bounds, dgate_up_bias)
            if up_dgrad and combine:
                dx_rows = new_dx_rows(dgate_up)
                up_dgrad(dh, None, tiles, gate_up, None, None, None, dx_rows, None, None)
                combine(dx_rows, positions, None, dx)
            if up_wgrad:
                up_wgrad(x, sources, dh, bounds, dgate_up)

        return run

    def _bind_wgrad(
        self, launch: Launch, config: Config, bind: Bind, name: str, tokens: TensorInfo, rows: TensorInfo
    ) -> Runner:
        """A function of the operand that is gathered, the sources, the sorted one, the bounds and the result."""
        y, sources, bounds = launch.tensor(name), row_vector(launch), bounds_layout(launch)
        is_hidden_first, y = (name == "ddown") != is_transposed(y), transposed(y) if is_transposed(y) else y
        if is_hidden_first:
            gemm = RaggedK(a=tokens, a_sources=sources, b=rows, bounds=bounds, y=y)
            first = self.bind_ragged_k(launch, config, bind, gemm)
            return lambda tokens, sources, rows, bounds, y: first(tokens, sources, rows, None, bounds, y)
        gemm = RaggedK(a=rows, b=tokens, b_sources=sources, bounds=bounds, y=y)
        second = self.bind_ragged_k(launch, config, bind, gemm)
        return lambda tokens, sources, rows, bounds, y: second(rows, None, tokens, sources, bounds, y)


def _scratch(launch: Launch, bind: Bind, layout: TensorInfo | None) -> Callable[[Any], Any]:
    """A function of the gradient of `gate_up`. That is written last, so until then it serves as scratch."""
    gradient = launch.tensors["dgate_up"]
    if layout is None:
        return lambda _: None
    if gradient and gradient.span >= layout.span:
        return lambda gradient: gradient
    allocate = bind.allocator(layout)
    return lambda _: allocate()
