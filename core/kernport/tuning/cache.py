"""Tuning results on disk, one small file each. A problem with the folder never fails a call.

Files are renamed into place atomically, so readers need no lock. If two processes race, the last wins.
"""

import hashlib
import json
import logging
import os
import re
import uuid
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

FORMAT = 1

_logger = logging.getLogger("kernport")
_unsaved: dict[Path, Any] = {}


def cache_folder() -> Path:
    if chosen := os.environ.get("KERNPORT_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "kernport")


def load_result(key: Mapping[str, Any]) -> Any:
    """What was saved under `key`, or None."""
    path = _path(key)
    if path in _unsaved:
        return _unsaved[path]
    stored = _read(path)
    return stored.get("result") if (stored.get("format"), stored.get("key")) == (FORMAT, key) else None


def save_result(key: Mapping[str, Any], result: Any) -> bool:
    """Whether it reached the disk. If not, this process still remembers it."""
    path = _path(key)
    stored_format = _read(path).get("format")
    try:
        if isinstance(stored_format, int) and stored_format > FORMAT:
            raise FileExistsError(0, "a newer Kernport keeps its results there")
        _write(path, json.dumps({"format": FORMAT, "key": key, "result": result}, indent=1))
    except OSError as error:
        _unsaved[path] = result
        _warn_once(cache_folder(), error.strerror)
    return path not in _unsaved


def _path(key: Mapping[str, Any]) -> Path:
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:24]
    device, kernel = (re.sub(r"\W+", "-", name) for name in (key["device"]["name"], key["kernel"]))
    return cache_folder() / "tuning" / device / f"{kernel}-{digest}.json"


def _read(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return stored if isinstance(stored, dict) else {}


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not `tempfile`, whose files only their owner can read: a team may share one folder.
    draft = path.with_name(f"{uuid.uuid4().hex}.tmp")
    try:
        draft.write_text(text, encoding="utf-8")
        os.replace(draft, path)
    finally:
        with suppress(OSError):
            draft.unlink()


@cache
def _warn_once(folder: Path, cause: str | None) -> None:
    # Logged, because `-W error` would turn a warning into a failed op.
    _logger.warning("Kernport cannot keep tuning results in %s: %s. Set KERNPORT_CACHE_DIR.", folder, cause)
