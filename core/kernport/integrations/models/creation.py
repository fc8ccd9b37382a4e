"""For `kernport run`: patches each transformers model and trainer, and saves what ran at exit."""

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
from kernport.integrations.models.examining import fused_losses, patch_parts
from kernport.integrations.models.parts.reading import MAY_READ, set_reading
from kernport.integrations.models.report import PatchReport
from kernport.integrations.models.trainers import attaching, trl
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
    set_reading(fused_losses(model), MAY_READ)


def patch_new_trainers(base: Any) -> None:
    """`base` is transformers' `Trainer`. A subclass's constructor goes on after the base's, so this waits."""
    init = base.__init__

    @functools.wraps(init)
    def init_and_prepare(trainer: Any, *args: Any, **kwargs: Any) -> None:
        init(trainer, *args, **kwargs)
        trl.before_precomputing(trainer, _attach)

    def attaching_first(method: Any) -> Any:
        @functools.wraps(method)
        def run(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            _attach(trainer)
            return method(trainer, *args, **kwargs)

        return run

    base.__init__ = init_and_prepare
    for name in "train", "evaluate", "predict":
        setattr(base, name, attaching_first(getattr(base, name)))


def _attach(trainer: Any) -> None:
    """Its report takes the place of its models'."""
    if attaching.is_attached(trainer):
        return
    reports = {}
    for role, model in attaching.models_of(trainer).items():
        inner = set(model.modules())
        if found := [report for held, report in _reports if held() in inner]:
            reports[role] = found[-1]
        _reports[:] = [(held, report) for held, report in _reports if held() not in inner]
    report = attaching.attach(trainer, reports, loss=True)
    _reports.append((weakref.ref(trainer), report))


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
