"""linears, as chains of GEMMs that accumulate in place: no pass adds, scales or casts an activation."""

from collections.abc import Callable
from typing import Any

from kernport.kernels.linears.gemms import Gemms
from kernport.kernels.linears.projections import Projections, Tensors
from kernport.records import Bind, Config, Footprint, Launch, Runner, Schedule
from kernport.records.layer import MAX_LAYERS


def by_name(launch: Launch, run: Callable[[Tensors], None]) -> Runner:
    """The runner for a function that takes the tensors by name, and those with leading dims as matrices."""
    names = list(launch.tensors)

    def runner(*tensors: Any) -> None:
        flat = [x if x is None or x.dim() == 2 else x.view(-1, x.shape[-1]) for x in tensors]
        run(dict(zip(names, flat, strict=True)))

    return runner


class Linears(Schedule):
    """A subclass may bring its own `gemms`."""

    def gemms(self, launch: Launch, config: Config, bind: Bind) -> Gemms:
        return Gemms(launch, bind)

    def configs(self, launch: Launch) -> list[Config]:
        return [Config()]

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return (1,)

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        return Footprint(held=0)

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        positions = [at for at in range(MAX_LAYERS) if launch.tensors[f"weight{at}"]]
        group = Projections.of(gemms := self.gemms(launch, config, bind), positions)
        names = [f"{'d' * launch.kernel.backward}y{at}" for at in positions]
        layouts = [launch.tensor(name) for name in names]
        if not launch.kernel.backward:
            forward = group.bind_forward(gemms, launch.tensor("x"), layouts)
            return by_name(launch, lambda tensors: forward(tensors, tensors["x"], *map(tensors.get, names)))
        start, dx = group.bind_start_backward(gemms, layouts), launch.tensors["dx"]
        dgrad, finish = dx and group.bind_dgrad(gemms, dx, layouts), group.bind_finish_backward(gemms)

        def backward(tensors: Tensors) -> None:
            upstream = [tensors[name] for name in names]
            operands, drows = start(tensors, *upstream)
            if dgrad:
                dgrad(tensors["dx"], None, group.dgrad_products(operands, upstream, drows))
            finish(tensors, tensors["x"], drows, *upstream)

        return by_name(launch, backward)
