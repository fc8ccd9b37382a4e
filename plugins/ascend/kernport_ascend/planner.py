"""Ascend's real compiler, as far as it goes with no device and no CANN: front end and buffer planner."""

import importlib.util
import json
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

OVERFLOW = "ub overflow"

# The last stage, which makes the binary, comes only with CANN. So every run fails, at best there.
_REACHED_LAST_STAGE = "External hivmc run fails"
# Most kernels take a second. Near the limit, its search for a layout can go on for many minutes.
_MOST_SECONDS = 60
_MASKED_ACCESS = re.compile(r"tt\.load %[^,:]+, %|tt\.store %[^,:]+, %[^,:]+, %")
_FLAGS = (
    "--enable-auto-bind-sub-block=true",
    "--enable-hfusion-compile=true",
    "--enable-hivm-compile=true",
    "--enable-triton-kernel-compile=true",
    "--enable-memory-display",
    # Otherwise it meets an overflow by quietly trying again without the double buffers.
    "--enable-tuning-mode",
    # With threads, it crashes at random on matmuls.
    "--mlir-disable-threading",
)


def is_installed() -> bool:
    return all(map(importlib.util.find_spec, ("ascendnpuir", "triton"))) and bool(
        importlib.util.find_spec("triton.backends.ascend")
    )


def plan_buffer(source: Any, target: Any, options: Mapping[str, Any]) -> int:
    """The bytes of the unified buffer that the planner hands out. With room to spare, it reuses less."""
    import ascendnpuir

    compiler = Path(ascendnpuir.__file__).parent / "bin" / "bishengir-compile"
    flags = [f"--target={target.arch}", f"--enable-auto-multi-buffer={options['multibuffer']}", *_FLAGS]
    with TemporaryDirectory() as folder:
        Path(folder, "kernel.mlir").write_text(_to_linalg(source, target, options))
        command = [str(compiler), "kernel.mlir", *flags, "-o", "kernel"]
        try:
            result = subprocess.run(
                command, cwd=folder, capture_output=True, text=True, timeout=_MOST_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise RuntimeError(f"the planner found no layout in {_MOST_SECONDS} s") from None
        if result.returncode and _REACHED_LAST_STAGE not in result.stderr:
            raise RuntimeError(_first_error(result.stderr))
        records = [
            json.loads(path.read_text())["Record"] for path in Path(folder).glob("memory_info_aiv.json")
        ]
    buffers = [buffer for plans in records for plan in plans for buffer in plan["memory_info_array"]]
    return max((max(buffer["offset"]) + buffer["extent"] // 8 for buffer in buffers), default=0)


def _to_linalg(source: Any, target: Any, given: Mapping[str, Any]) -> str:
    """`triton.compile` would go on to ask for a device."""
    from triton._C.libtriton import ir
    from triton.backends.ascend import compiler
    from triton.compiler import make_backend

    backend, context = make_backend(target), ir.context()
    options, metadata = backend.parse_options(given), dict(given)
    ir.load_dialects(context)
    module = source.make_ir(options, backend.get_codegen_implementation(), backend.get_module_map(), context)
    module = compiler.make_ttir(module, metadata, options)
    try:
        _check_masks(str(module))
        linalg = compiler.ttir_to_linalg(module, metadata, options, named_ops=True)
    except subprocess.CalledProcessError as error:
        raise RuntimeError(_first_error(error.stderr.decode())) from error
    return str(compiler._parse_linalg_metadata(linalg, metadata)[0])


def _check_masks(ttir: str) -> None:
    """The front end drops, without a word, each mask that is more than the bounds of a tile."""
    from triton.backends.ascend.utils import _get_triton_adapter_opt_path

    command = [_get_triton_adapter_opt_path(), "--discrete-mask-access-conversion"]
    converted = subprocess.run(command, input=ttir.encode(), capture_output=True, check=True).stdout.decode()
    if dropped := len(_MASKED_ACCESS.findall(ttir)) - len(_MASKED_ACCESS.findall(converted)):
        raise RuntimeError(
            f"the front end drops {dropped} masks, so accesses would stray outside their tiles"
        )


def _first_error(output: str) -> str:
    lines = output.splitlines()
    for marker in OVERFLOW, "error:":
        if found := [line for line in lines if marker in line]:
            return found[0]
    return output[-500:]
