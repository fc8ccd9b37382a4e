"""`kernport run`."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from kernport.cli.common import CommandError, check_folder_of
from kernport.cli.startup import sitecustomize

_ARGUMENTS = Annotated[
    list[str] | None, typer.Argument(metavar="[ARGUMENT]...", help="The script's arguments.")
]


def run_command(
    script: Annotated[
        str, typer.Argument(metavar="SCRIPT", help="A Python script, or a launcher such as torchrun.")
    ],
    arguments: _ARGUMENTS = None,
    is_module: Annotated[
        bool, typer.Option("-m", help="SCRIPT is a module's name, as for python -m.")
    ] = False,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the summary as JSON.")
    ] = None,
) -> None:
    """Run a script with each transformers model that it creates patched, and then say what ran."""
    if is_module:
        command = [sys.executable, "-m", script]
    elif Path(script).is_file():
        command = [sys.executable, script]
    elif launcher := shutil.which(script):
        command = [launcher]
    else:
        raise CommandError(f"there is no script at {script}")
    if report:
        check_folder_of(report)
        if report.is_dir() or not os.access(report if report.exists() else report.parent, os.W_OK):
            raise CommandError(f"the report cannot be written to {report}")
        if report.resolve() == Path(script).resolve():
            raise CommandError(f"the report would overwrite the script {script}")
    settings = {
        "pid": os.getpid(),
        "prefix": sys.prefix,
        "folder": tempfile.mkdtemp(prefix="kernport-run-"),
        "file": report and str(report.resolve()),
        "reports": os.environ.get("RANK", "0") == "0",  # a launcher runs this command for each rank
    }
    paths = [os.path.dirname(sitecustomize.__file__), os.environ.get("PYTHONPATH")]
    environment = {
        sitecustomize.VARIABLE: json.dumps(settings),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }
    # The script takes this process's place, so its signals and its exit status are its own.
    os.execve(command[0], [*command, *(arguments or ())], os.environ | environment)
