"""For `kernport run`: patches each transformers model as it is created, and saves what ran at exit."""

import dataclasses
import functools
import json
import os
import weakref
from contextvars import ContextVar
from multiprocessing import util
from pathlib import Path
from typing import Any

from kernport.backends import caches
from kernport.integrations.models.patching import patch_parts
from kernport.integrations.models.report import PatchReport
from kernport.planning import tally

_is_loading = ContextVar("is_loading", default=False)
_reports: list[tuple[weakref.ref[Any], PatchReport]] = []


def patch_new_models(base: Any, folder: Path) -> None:
    """`base` is `PreTrainedModel`. A constructor ends in its `post_init`."""
    post_init, from_pretrained = base.post_init, base.from_pretrained.__func__

    @functools.wraps(post_init)
    def post_init_and_patch(model: Any) -> None:
        post_init(model)
        if not _is_loading.get():  # loading goes on to replace layers, as a quantizer does
            _patch(model)

    @functools.wraps(from_pretrained)
    def load_and_patch(*args: Any, **kwargs: Any) -> Any:
        token = _is_loading.set(True)
        try:
            loaded = from_pretrained(*args, **kwargs)
        finally:
            _is_loading.reset(token)
        _patch(loaded[0] if isinstance(loaded, tuple) else loaded)
        return loaded

    base.post_init, base.from_pretrained = post_init_and_patch, classmethod(load_and_patch)
    caches.clear()  # a plan that exists already counts nothing
    _count_in_this_process(folder)
    util.register_after_fork(base, lambda _: _count_in_this_process(folder))


def _patch(model: Any) -> None:
    inner = set(model.modules())
    _reports[:] = [(held, report) for held, report in _reports if held() not in inner]
    _reports.append((weakref.ref(model), patch_parts(model, {})))


def _count_in_this_process(folder: Path) -> None:
    tally.start()
    util.Finalize(None, _save, (folder, len(_reports)), exitpriority=0)  # a forked worker runs no `atexit`


def _save(folder: Path, inherited: int) -> None:
    if not (folder.is_dir() and (tally.calls or tally.fallbacks or len(_reports) > inherited)):
        return
    record = {
        "models": [{"text": str(report), **dataclasses.asdict(report)} for _, report in _reports],
        "calls": [[*key, count] for key, count in tally.calls.items()],
        "fallbacks": [[*key, count] for key, count in tally.fallbacks.items()],
    }
    written = folder / f"{os.getpid()}.partial"
    written.write_text(json.dumps(record))
    written.replace(written.with_suffix(".json"))
