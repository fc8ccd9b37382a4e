"""gated_mlp. A vendor may put the gate into its GEMMs' epilogues; here it is one pass in each direction."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from kernport.kernels.gated.blocks import Gated
from kernport.kernels.linears.gemms import Gemms, Product
from kernport.kernels.linears.linears import by_name
from kernport.kernels.linears.projections import Projections, Tensors
from kernport.records import Bind, Config, Footprint, Launch, Runner, Schedule, TensorInfo

GateForward = Callable[[Tensors], None]
"""From `x`, it fills `activated`, and `gate` and `up` if they are kept."""
GateBackward = Callable[[Sequence[Product], Tensor, Tensor, Tensor, Tensor, Tensor | None], None]
"""From the products whose sum is the gradient of `activated`, and from `gate` and `up`, it fills their
gradients, and `activated` if that is wanted."""

_PASS = Gated()


def needs_activated(launch: Launch) -> bool:
    return bool(launch.tensors["dweight2"] or launch.tensors["dlora_a2"])


class Fused(Schedule):
    """All that surrounds the gate."""

    def gemms(self, launch: Launch, config: Config, bind: Bind) -> Gemms:
        return Gemms(launch, bind)

    @abstractmethod
    def bind_gate(self, gemms: Gemms, config: Config, gate_up: Projections) -> GateForward: ...

    @abstractmethod
    def bind_gate_backward(
        self, gemms: Gemms, config: Config, products: Sequence[Product]
    ) -> GateBackward: ...

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        gemms = self.gemms(launch, config, bind)
        groups = Projections.of(gemms, (0, 1)), Projections.of(gemms, (2,), "down_rows")
        return by_name(
            launch, (self._backward if launch.kernel.backward else self._forward)(gemms, config, *groups)
        )

    def _forward(self, gemms: Gemms, config: Config, gate_up: Projections, down: Projections) -> Any:
        gate, skips_down = self.bind_gate(gemms, config, gate_up), gemms.launch.scalars["skips_down"]
        project = down.bind_forward(gemms, gemms.launch.tensor("activated"), [gemms.launch.tensor("y")])

        def run(tensors: Tensors) -> None:
            gate(tensors)
            if skips_down:
                down.start_forward(tensors, tensors["activated"])
            else:
                project(tensors, tensors["activated"], tensors["y"])

        return run

    def _backward(self, gemms: Gemms, config: Config, gate_up: Projections, down: Projections) -> Any:
        launch = gemms.launch
        dy, dx, recomputes = launch.tensor("dy"), launch.tensors["dx"], needs_activated(launch)
        wide = replace(launch.tensor("gate"), aligned=True)
        start_down, start_gate_up = (
            down.bind_start_backward(gemms, [dy]),
            gate_up.bind_start_backward(gemms, [wide] * 2),
        )
        gate = self.bind_gate_backward(
            gemms, config, down.dgrad_products(down.layouts, [dy], down.layouts.rows)
        )
        dgrad, allocate = dx and gate_up.bind_dgrad(gemms, dx, [wide] * 2), gemms.bind.allocator(wide)

        finish_down, finish_gate_up = down.bind_finish_backward(gemms), gate_up.bind_finish_backward(gemms)

        def through_down(tensors: Tensors) -> tuple[Tensor, Tensor]:
            dy, dgate, dup, activated = (
                tensors["dy"],
                allocate(),
                allocate(),
                allocate() if recomputes else None,
            )
            operands, drows = start_down(tensors, dy)
            gate(
                down.dgrad_products(operands, [dy], drows),
                tensors["gate"],
                tensors["up"],
                dgate,
                dup,
                activated,
            )
            finish_down(tensors, activated, drows, dy)
            return dgate, dup

        def run(tensors: Tensors) -> None:
            upstream = through_down(tensors)
            operands, drows = start_gate_up(tensors, *upstream)
            if dgrad:
                dgrad(tensors["dx"], None, gate_up.dgrad_products(operands, upstream, drows))
            finish_gate_up(tensors, tensors["x"], drows, *upstream)

        return run


def _pass_of(launch: Launch) -> Launch:
    """The gate alone, as swiglu's kernels see a contiguous call."""
    gate = launch.tensor("gate" if launch.kernel.backward else "activated")
    row = TensorInfo(shape=(1, 1, math.prod(gate.shape)), strides=(0, 0, 1), dtype=gate.dtype)
    tensors: dict[str, TensorInfo | None] = dict.fromkeys(("gate", "up", "y"), row)
    if launch.kernel.backward:
        kept = {name: replace(row, aligned=launch.tensor(name).aligned) for name in ("gate", "up")}
        tensors = {"dy": row, **kept, "dgate": row, "dup": row, "y": row if needs_activated(launch) else None}
    sizes = {"groups": 1, "rows": 1, "width": row.shape[2]}
    kernel = replace(launch.kernel, code="kernport.kernels.gated.blocks:Gated")
    return replace(launch, kernel=kernel, sizes=sizes, tensors=tensors)


class GatedMLP(Fused):
    """The config is the pass's."""

    config_keys = _PASS.config_keys

    def configs(self, launch: Launch) -> list[Config]:
        return _PASS.configs(_pass_of(launch))

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        return _PASS.tile_axes(_pass_of(launch))

    def inner_axis(self, launch: Launch) -> str | None:
        return _PASS.inner_axis(_pass_of(launch))

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return _PASS.tile(launch, config)

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        return _PASS.footprint(_pass_of(launch), config)

    def bind_gate(self, gemms: Gemms, config: Config, gate_up: Projections) -> GateForward:
        wide, keeps = gemms.launch.tensor("activated"), gemms.launch.tensors["gate"] is not None
        project, allocate = (
            gate_up.bind_forward(gemms, gemms.launch.tensor("x"), [wide] * 2),
            gemms.bind.allocator(wide),
        )
        activate = _PASS.prepare(_pass_of(gemms.launch), config, gemms.bind)

        def run(tensors: Tensors) -> None:
            gate, up = (tensors["gate"], tensors["up"]) if keeps else (allocate(), allocate())
            project(tensors, tensors["x"], gate, up)
            activate(gate, up, tensors["activated"])

        return run

    def bind_gate_backward(self, gemms: Gemms, config: Config, products: Sequence[Product]) -> GateBackward:
        wide = replace(gemms.launch.tensor("gate"), aligned=True)
        dgrad, allocate = gemms.sum(wide, None, products), gemms.bind.allocator(wide)
        differentiate = _PASS.prepare(_pass_of(gemms.launch), config, gemms.bind)

        def run(products: Sequence[Product], *others: Tensor | None) -> None:
            dgrad(dactivated := allocate(), None, products)
            differentiate(dactivated, *others)

        return run
