"""The `kernport` command."""

import sys

import typer

from kernport.cli.bench import bench_command
from kernport.cli.check import check_command
from kernport.cli.common import Command, CommandError
from kernport.cli.coverage import coverage_command
from kernport.cli.explain import explain_command
from kernport.cli.listing import backends_command, ops_command
from kernport.cli.new_backend import new_backend_command
from kernport.cli.run import run_command
from kernport.cli.tune import tune_command
from kernport.errors import KernportError

app = typer.Typer(
    help="Fast Triton kernels under PyTorch ops, on any vendor's hardware.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("ops", cls=Command)(ops_command)
app.command("backends", cls=Command)(backends_command)
app.command("explain", cls=Command)(explain_command)
app.command("run", cls=Command, context_settings={"allow_interspersed_args": False})(run_command)
app.command("coverage", cls=Command)(coverage_command)
app.command("check", cls=Command)(check_command)
app.command("bench", cls=Command)(bench_command)
app.command("tune", cls=Command)(tune_command)
app.command("new-backend", cls=Command)(new_backend_command)


def main(args: list[str] | None = None) -> None:
    try:
        app(args, prog_name="kernport")
    except (CommandError, KernportError) as error:
        print(f"kernport: {error}", file=sys.stderr)
        sys.exit(2)
