"""`kernport explain`."""

from contextlib import nullcontext
from typing import Annotated, Any

import torch
import typer

from kernport.backends.scope import current_scope, simulate
from kernport.cli.common import (
    AsJson,
    CommandError,
    Dim,
    Simulated,
    best_device,
    parse_shape,
    print_json,
)
from kernport.cli.workload import meta_example
from kernport.errors import KernportError, summarize
from kernport.explanation import explain_on
from kernport.planning.plan import Plan
from kernport.records import Benchmark
from kernport.registry import find_dtype, resolve_op_name
from kernport.specs.catalog import find_operator

_CONFIG_KEYS = ("meta", "num_warps", "num_stages", "options")
_REFUSAL_KEYS = ("backend", "kernel", "reason")


def explain_command(
    op: Annotated[str, typer.Argument(help="The op's name, or an ATen op's.")],
    shape: Annotated[str, typer.Option(help="The input's sizes, such as 4096,32000.")],
    dtype: Annotated[str, typer.Option(help="The input's dtype.")] = "float32",
    dim: Dim = -1,
    simulated: Simulated = None,
    as_json: AsJson = False,
) -> None:
    """Show the kernel, config and grid that a call gets, and what was skipped."""
    op = resolve_op_name(op)
    spec = find_operator(op).spec
    sizes, element = parse_shape(shape), find_dtype(dtype)
    with simulate(simulated) if simulated else nullcontext():
        device = torch.device("cpu") if current_scope().simulate else best_device()
        try:
            args = meta_example(spec, Benchmark(shape=sizes, dtype=element, dim=dim))
            explanation = explain_on(device, op, *args)
        except KernportError:
            raise
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            raise CommandError(summarize(error)) from error
    if as_json:
        backward = explanation.backward and _plan_json(explanation.backward)
        print_json({"op": op, **_plan_json(explanation.forward), "backward": backward})
    else:
        print(explanation)


def _plan_json(plan: Plan) -> dict[str, Any]:
    return {
        "backend": plan.backend,
        "kernel": plan.kernel,
        "device": plan.launch and plan.launch.profile.name,
        "simulated": plan.simulated,
        "config": plan.config and {key: getattr(plan.config, key) for key in _CONFIG_KEYS},
        "grids": plan.grids,
        "reason": plan.reason,
        "skipped": [{key: getattr(refusal, key) for key in _REFUSAL_KEYS} for refusal in plan.refusals],
    }
