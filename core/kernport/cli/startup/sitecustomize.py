"""Sets a process up for `kernport run`. The first process also prints the summary of all of them.

It imports only the standard library until the script imports a model, because a script may first set the
variables that torch and transformers read on import.
"""

import atexit
import importlib.util
import json
import os
import shutil
import sys
from collections import Counter
from pathlib import Path
from typing import Any

VARIABLE = "_KERNPORT_RUN"


class _AfterImport:
    """A finder that lets the others find transformers' base classes, and then wraps those."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in ("transformers.modeling_utils", "transformers.trainer"):
            return None
        found = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, found))
        execute = spec.loader.exec_module

        def execute_and_wrap(module: Any) -> None:
            execute(module)
            from kernport.integrations.models import creation

            if name == "transformers.trainer":
                creation.patch_new_trainers(module.Trainer)
            else:
                creation.patch_new_models(module.PreTrainedModel, Path(self._folder))

        spec.loader.exec_module = execute_and_wrap
        return spec


def _finish(settings: dict[str, Any]) -> None:
    if os.getpid() != settings["pid"]:
        return
    records = [json.loads(path.read_text()) for path in sorted(Path(settings["folder"]).glob("*.json"))]
    shutil.rmtree(settings["folder"], ignore_errors=True)
    if not settings["reports"]:
        return
    summary = {
        "processes": len(records),
        "models": [*{model["text"]: model for record in records for model in record["models"]}.values()],
        "calls": _summed(records, "calls", ["op", "backend", "kernel"]),
        "fallbacks": _summed(records, "fallbacks", ["what", "reason"]),
    }
    print(*_lines(summary), sep="\n", file=sys.stderr)
    if settings["file"]:
        Path(settings["file"]).write_text(json.dumps(summary, indent=2) + "\n")


def _summed(records: list[dict[str, Any]], table: str, names: list[str]) -> list[dict[str, Any]]:
    counts = Counter[tuple[str, ...]]()
    for record in records:
        counts.update({tuple(key): count for *key, count in record[table]})
    return [{**dict(zip(names, key, strict=True)), "count": count} for key, count in sorted(counts.items())]


def _lines(summary: dict[str, Any]) -> list[str]:
    if not summary["models"]:
        return ["kernport run: the script created no transformers model, so nothing was patched"]
    where = f", in {summary['processes']} processes" if summary["processes"] > 1 else ""
    calls = [
        f"  {row['count']:8} x {row['op']}: {row['backend']}/{row['kernel']}" for row in summary["calls"]
    ]
    fallbacks = [f"  {row['count']:8} x {row['what']}: {row['reason']}" for row in summary["fallbacks"]]
    return [
        "kernport run: patched",
        *(model["text"] for model in summary["models"]),
        f"kernels that ran{where}:" if calls else "no kernel ran",
        *calls,
        "fell back to PyTorch:" if fallbacks else "nothing fell back",
        *fallbacks,
    ]


def _start() -> None:
    sys.path.remove(os.path.dirname(__file__))
    settings = json.loads(os.environ.get(VARIABLE, "{}"))
    if settings.get("prefix") == sys.prefix:  # another environment's Python may have no Kernport
        sys.meta_path.insert(0, _AfterImport(settings["folder"]))
        atexit.register(_finish, settings)
    # The environment may have a module of this name, which this one hides.
    this = sys.modules.pop(__name__)
    sys.modules[__name__] = importlib.import_module(__name__) if importlib.util.find_spec(__name__) else this


if __name__ == "sitecustomize":
    _start()
