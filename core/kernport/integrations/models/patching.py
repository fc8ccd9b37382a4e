"""`patch` and `unpatch`, of a model or of all that a trainer runs."""

import warnings
from functools import partial
from typing import Any

import torch

from kernport.integrations.models.examining import patch_parts, restore
from kernport.integrations.models.parts.reading import forget_reading
from kernport.integrations.models.report import PatchEntry, PatchReport
from kernport.integrations.models.trainers import attaching, trl


def patch(
    model: Any,
    *,
    norms: bool = True,
    mlp: bool = True,
    rope: bool = True,
    loss: bool = True,
    experts: bool = True,
    attention: bool = True,
    lora: bool = True,
    layers: bool = True,
) -> PatchReport:
    """Make this one model use the kernels, in place. Its parameters and state dict stay as they are.

    In training, a call with `labels` then returns no logits, unless it passes `return_logits=True`.
    A later call of `patch` switches parts on and off.

    Given a trainer of transformers or TRL, it patches the policy, the reference and the teacher, and the
    trainer's own head. Code that reads the logits then gets them.
    """
    wanted = {
        "norms": norms,
        "mlp": mlp,
        "rope": rope,
        "loss": loss,
        "experts": experts,
        "attention": attention,
        "lora": lora,
        "layers": layers,
    }
    if attaching.is_trainer(model):
        report = _patch_trainer(model, wanted)
        trl.precompute_again(model, repr(wanted))
    else:
        report = patch_parts(_checked("patch", model), wanted)
    if not report.replaced and any(wanted.values()):
        warnings.warn(f"kernport.patch: {report}", stacklevel=2)
    return report


def _patch_trainer(trainer: Any, wanted: dict[str, bool]) -> PatchReport:
    if not attaching.is_attached(trainer) and (reason := trl.why_rounding_must_stay(trainer)):
        name = type(trainer).__name__
        entry = PatchEntry(module="model", class_name=name, part="other", reason=reason)
        return PatchReport(model=name, family=None, replaced=(), left=(entry,))
    attaching.detach(trainer)
    reports = {}
    for role, model in attaching.models_of(trainer).items():
        with trl.own_forwards(model):
            reports[role] = patch_parts(model, wanted)
    return attaching.attach(
        trainer, reports, loss=wanted["loss"], patch_new=partial(patch_parts, wanted=wanted)
    )


def unpatch(model: Any) -> None:
    """Undo `patch`."""
    if not attaching.is_trainer(model):
        return _unpatch_model(_checked("unpatch", model))
    attaching.detach(model)
    for each in attaching.models_of(model).values():
        with trl.own_forwards(each):
            _unpatch_model(each)
    return trl.precompute_again(model, "")


def _unpatch_model(model: torch.nn.Module) -> None:
    for module in model.modules():
        restore(module)
        forget_reading(module)


def _checked(function: str, model: Any) -> torch.nn.Module:
    if not isinstance(model, torch.nn.Module):
        found = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise TypeError(
            f"{function} expects an instance of torch.nn.Module, but got {found}. It also takes a Trainer"
        )
    return model
