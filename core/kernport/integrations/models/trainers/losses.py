"""Tells a trainer's model, call by call, whether its logits may be read; and fuses the label smoothing."""

import functools
from typing import Any

import torch
import torch.nn.functional as F

from kernport.integrations.models.calls import rounding_as_in_training
from kernport.integrations.models.examining import fused_losses
from kernport.integrations.models.parts.lazy_logits import LazyLogits, as_loss_of
from kernport.integrations.models.parts.reading import MAY_READ, Reading, reading_for_now, set_reading
from kernport.integrations.models.parts.wrapped_calls import has_foreign_hooks
from kernport.integrations.models.trainers.overrides import override
from kernport.nn.stock import home_of


def attach(trainer: Any) -> None:
    compute_loss, prediction_step = trainer.compute_loss, trainer.prediction_step
    is_stock = {name: _is_stock(getattr(trainer, name)) for name in ("compute_loss", "prediction_step")}
    models_in = functools.lru_cache(maxsize=1)(fused_losses)
    wants_only_loss = False
    set_reading(models_in(trainer.model), MAY_READ)

    @functools.wraps(compute_loss)
    def compute_loss_fused(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        models, smoother = models_in(trainer.model), trainer.label_smoother
        smooths = _is_stock_smoother(smoother) and trainer.compute_loss_func is None
        if wants_only_loss:
            returns_logits = not is_stock["prediction_step"]
        else:
            returns_logits = bool(args[0] if args else kwargs.get("return_outputs"))
        has_own_loss = not is_stock["compute_loss"] or smoother or trainer.compute_loss_func
        may_read = bool(returns_logits or has_own_loss) or not _passes_outputs_on(trainer.model, models)
        trainer.label_smoother = FusedSmoother(smoother) if smooths else smoother
        try:
            with (
                reading_for_now(models, Reading(may_read, wants_only_loss, smooths)),
                rounding_as_in_training(),
            ):
                return compute_loss(model, inputs, *args, **kwargs)
        finally:
            trainer.label_smoother = smoother

    @functools.wraps(prediction_step)
    def prediction_step_fused(
        model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        nonlocal wants_only_loss
        wants_only_loss = bool(prediction_loss_only)
        try:
            return prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)
        finally:
            wants_only_loss = False

    override(trainer, "compute_loss", compute_loss_fused)
    override(trainer, "prediction_step", prediction_step_fused)


def _is_stock(method: Any) -> bool:
    return home_of(getattr(method, "__func__", None)) == "transformers.trainer"


def _is_stock_smoother(smoother: Any) -> bool:
    return home_of(type(smoother).__call__) == "transformers.trainer_pt_utils"


def _passes_outputs_on(wrapper: Any, models: list[torch.nn.Module]) -> bool:
    """Whether no code between the trainer and the model sees the logits, as PEFT's prompt learning does."""
    model = wrapper
    if home_of(type(wrapper).forward) == "peft.peft_model":
        if any(config.is_prompt_learning for config in wrapper.peft_config.values()):
            return False
        model = wrapper.get_base_model()
    return model in models and not any(_is_watched(each) for each in (wrapper, model))


def _is_watched(module: torch.nn.Module) -> bool:
    """accelerate's wrappers keep the forward that they wrap, and read nothing."""
    inner = vars(module).get("_original_forward") or vars(module).get("_old_forward") or module.forward
    return has_foreign_hooks(module) or getattr(inner, "__func__", None) is not type(module).forward


class FusedSmoother:
    """transformers' `LabelSmoother`. Of lazy logits it computes the same loss without reading them."""

    def __init__(self, stock: Any) -> None:
        self._stock = stock

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def __call__(self, model_output: Any, labels: Any, shift_labels: bool = False, **options: Any) -> Any:
        lazy = model_output["logits"] if isinstance(model_output, dict) else model_output[0]
        logits: Any = lazy.deferred if isinstance(lazy, LazyLogits) and lazy.read is None else None
        is_known = labels.shape == lazy.shape[:-1] and options.keys() <= {"num_items_in_batch"}
        if logits is None or not is_known or lazy.requires_grad != torch.is_grad_enabled():
            return self._stock(model_output, labels, shift_labels=shift_labels, **options)
        if shift_labels:
            labels = F.pad(labels[..., 1:], (0, 1), value=self.ignore_index)
        is_counted, count = labels != self.ignore_index, options.get("num_items_in_batch")
        total = F.cross_entropy(
            logits.float().flatten(0, labels.dim() - 1), labels.flatten(), ignore_index=self.ignore_index,
            reduction="sum", label_smoothing=self.epsilon,
        )  # fmt: skip
        count = is_counted.sum() if count is None else count
        return as_loss_of(lazy, total / (count.to(total.device) if torch.is_tensor(count) else count))
