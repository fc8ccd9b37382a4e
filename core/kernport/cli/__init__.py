"""The `kernport` command."""

import sys

import typer

from kernport.cli.bench import bench_command
from kernport.cli.check import check_command
from kernport.cli.common import CommandError
from kernport.cli.explain import explain_command
from kernport.cli.listing import backends_command, ops_command
from kernport.cli.new_backend import new_backend_command
from kernport.cli.tune import tune_command
from kernport.errors import KernportError

app = typer.Typer(
    help="Fast Triton kernels under PyTorch ops, on any vendor's hardware.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("ops")(ops_command)
app.command("backends")(backends_command)
app.command("explain")(explain_command)
app.command("check")(check_command)
app.command("bench")(bench_command)
app.command("tune")(tune_command)
app.command("new-backend")(new_backend_command)


def main(args: list[str] | None = None) -> None:
    try:
        app(args, prog_name="kernport")
    except (CommandError, KernportError) as error:
        print(f"kernport: {error}", file=sys.stderr)
        sys.exit(2)
