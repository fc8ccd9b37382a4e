"""Makes a trainer whose models are patched run their fused loss, and reports what will run."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from kernport.integrations.models.report import PatchEntry, PatchReport
from kernport.integrations.models.trainers import losses, trl
from kernport.integrations.models.trainers.overrides import is_overridden, override, undo_overrides

is_attached = is_overridden


def is_trainer(value: Any) -> bool:
    return any(
        (cls.__module__, cls.__name__) == ("transformers.trainer", "Trainer") for cls in type(value).__mro__
    )


def models_of(trainer: Any) -> dict[str, torch.nn.Module]:
    """The policy, the reference and the teachers, each once, by where the trainer has them."""
    found = {role: getattr(trainer, role, None) for role in ("model", "ref_model", "teacher_model")}
    found |= {
        f"teacher_models[{key!r}]": each for key, each in getattr(trainer, "teacher_models", {}).items()
    }
    roles = {model: role for role, model in reversed(found.items()) if isinstance(model, torch.nn.Module)}
    return {role: model for model, role in reversed(roles.items())}


def attach(
    trainer: Any, reports: dict[str, PatchReport], *, loss: bool,
    patch_new: Callable[[Any], object] = lambda model: None,
) -> PatchReport:  # fmt: skip
    """`reports` are those of its models. `patch_new` is for one that its `model_init` makes."""
    make_model = trainer.call_model_init

    def call_model_init(*args: Any, **kwargs: Any) -> Any:
        patch_new(model := make_model(*args, **kwargs))
        return model

    override(trainer, "call_model_init", call_model_init)
    losses.attach(trainer)
    heads = trl.attach(trainer, models_of(trainer)) if loss else []
    entries: list[PatchEntry] = []
    for role, report in reports.items():
        # A model's own loss is of no account where the trainer never asks for it.
        has_loss = role == "model" and trl.calls_models_loss(trainer)
        entries += [
            replace(entry, module=f"{role}.{entry.module}".rstrip("."))
            for entry in (*report.replaced, *report.left)
            if entry.part != "loss" or has_loss
        ]
    return PatchReport(
        model=type(trainer).__name__,
        family=next((report.family for report in reports.values()), None),
        replaced=tuple(entry for entry in (*heads, *entries) if entry.op),
        left=tuple(entry for entry in (*heads, *entries) if not entry.op),
    )


def detach(trainer: Any) -> None:
    undo_overrides(trainer)
    trl.detach(models_of(trainer))
