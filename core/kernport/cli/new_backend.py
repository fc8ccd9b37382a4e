"""`kernport new-backend`."""

import re
import shutil
import warnings
from contextlib import suppress
from keyword import iskeyword
from pathlib import Path
from string import Template
from typing import Annotated

import torch
import typer

from kernport import API_VERSION, __version__
from kernport.backends import discovery
from kernport.cli.common import AsJson, CommandError, print_json
from kernport.errors import PluginWarning

_TEMPLATE = Path(__file__).parent / "template"
_NAME = re.compile(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*")
_MAX_LENGTH = 32


def new_backend_command(
    name: Annotated[str, typer.Argument(help="The backend's name, such as acme.")], as_json: AsJson = False
) -> None:
    """Write ./kernport-NAME, a plugin that runs every op on a device with no operator library."""
    _check_name(name)
    folder = Path(f"kernport-{name}")
    if folder.is_symlink() or folder.exists():
        raise CommandError(f"{folder} exists already, and new-backend overwrites nothing")
    _check_unused(name)
    files = _render(name)
    try:
        _write(folder, files)
    except OSError as error:
        raise CommandError(f"cannot write {folder}: {error.strerror}") from error
    if as_json:
        print_json({"folder": str(folder), "files": sorted(files)})
    else:
        print(f"Wrote {folder}. Next:\n  pip install -e {folder}\n  kernport check --backend {name}")


def _check_name(name: str) -> None:
    if not _NAME.fullmatch(name) or len(name) > _MAX_LENGTH:
        raise CommandError(
            f"{name!r} is not a backend name: start with a letter, and use up to {_MAX_LENGTH} lowercase "
            "letters and digits, with single hyphens or underscores between them"
        )
    if name == discovery.REFERENCE:
        raise CommandError(f"the name {name!r} stands for plain PyTorch")


def _check_unused(name: str) -> None:
    """pip treats hyphens and underscores alike, so such a name would replace an installed plugin."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PluginWarning)
        for plugin in discovery.plugins():
            if _package(plugin.name) == _package(name):
                raise CommandError(f"the backend {plugin.name!r} is installed already, by {plugin.origin}")


def _package(name: str) -> str:
    return f"kernport_{name.replace('-', '_')}"


def _device_type(name: str) -> str:
    """Torch takes only letters and underscores, and no name that it uses itself."""
    letters = "_".join(re.findall("[a-z]+", name))
    with suppress(RuntimeError):
        if torch.device(letters).type != torch._C._get_privateuse1_backend_name():
            return f"{letters}_chip"
        return letters  # the vendor's torch has registered it already
    return f"{letters}_chip" if hasattr(torch, letters) or iskeyword(letters) else letters


def _render(name: str) -> dict[str, str]:
    """Each file's text, by its path in the new folder."""
    values = {
        "name": name,
        "package": _package(name),
        "device": f"{name}-example",
        "device_type": _device_type(name),
        "version": __version__,
        "api_version": API_VERSION,
    }
    renamed = {
        "package": _package(name),
        "table.yaml": f"{name}.yaml",
        "torch.py": f"torch_{_device_type(name)}.py",
    }
    files = {}
    for source in _TEMPLATE.rglob("*.in"):
        parts = source.relative_to(_TEMPLATE).with_suffix("").parts
        path = "/".join(renamed.get(part, part) for part in parts)
        files[path] = Template(source.read_text("utf-8")).substitute(values)
    return files


def _write(folder: Path, files: dict[str, str]) -> None:
    folder.mkdir()
    try:
        for path, text in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text, "utf-8")
    except BaseException:
        shutil.rmtree(folder)  # half a package would only block the next attempt
        raise
