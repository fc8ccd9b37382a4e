"""Prints the plan of every sample and benchmark shape on every known device, to diff across a refactor.

    python tools/dump_plans.py [OP...] > plans.txt

Arguments are printed by position, so renaming a Triton function or its parameters changes nothing.
"""

import sys
from collections.abc import Iterator, Sequence

from kernport import Plan
from kernport.launch.binding import list_bindings
from kernport.testing.compilation import spec_calls
from kernport.testing.targets import find_targets


def describe(plan: Plan) -> Iterator[str]:
    if not (plan.launch and plan.config):
        yield "  reference"
        return
    launch, config = plan.launch, plan.config
    verdict = launch.kernel.library_is_faster
    yields = bool(verdict(launch) if callable(verdict) else verdict)
    yield f"  {plan.backend}/{plan.kernel}: {config}; {launch.footprint(config)}; yields to PyTorch: {yields}"
    for binding in list_bindings(launch, config):
        layouts = [info and tuple(vars(info).values()) for info in binding.tensors]
        yield f"    {binding.grid} {layouts} {list(binding.scalars.values())}"


def main(ops: Sequence[str | None]) -> None:
    for target in find_targets(hardware=False):
        for call in (call for op in ops or [None] for call in spec_calls(target, op)):
            lines = [line for plan in call.plans(target) for line in describe(plan)]
            print(f"{target}: {call.name}", *lines, sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
