"""Finds where a TRL trainer calls its own head, and points that at Kernport's.

TRL's code goes on doing all else, such as the shift, the masks and the auxiliary loss. It reads its head from
a global. So the function that belongs to this model or trainer gets code that reads another global, and other
trainers in the process stay as they are.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch

from kernport.integrations.models.calls import rounding_as_in_training
from kernport.integrations.models.report import PatchEntry
from kernport.integrations.models.trainers.overrides import override
from kernport.integrations.models.trainers.trl_heads import LogProbs, divergence_loss, why_not_ours
from kernport.nn.stock import home_of

FIRST_RELEASE, LAST_RELEASE = (1, 17), (1, 21)

_PREFIX = "_kernport"
_DIVERGENCE = "_chunked_divergence_loss"
_REFERENCE_COLUMNS = {"ref_chosen_logps", "ref_rejected_logps", "ref_logps", "ref_KL_logps"}


def _classes(trainer: Any) -> set[str]:
    return {cls.__name__ for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.")}


def _why_unknown() -> str | None:
    release = sys.modules["trl"].__version__
    if FIRST_RELEASE <= tuple(map(int, release.split(".")[:2])) <= LAST_RELEASE:
        return None
    return "TRL {} is not among the known releases, {}.{} to {}.{}".format(
        release, *FIRST_RELEASE, *LAST_RELEASE
    )


def _why_replaced() -> str | None:
    for home, name in ("utils", "_ChunkedLogProbFunction"), ("distillation_trainer", _DIVERGENCE):
        head = getattr(sys.modules.get(f"trl.trainer.{home}"), name, None)
        if head is not None and not home_of(getattr(head, "forward", head)).startswith("trl."):
            return f"other code has replaced its {name}"
    return None


def _fused_forward(module: torch.nn.Module) -> Any:
    """The function that TRL's `add_fused_lm_head` made for this module, beneath any wrappers; or None."""

    def is_trls(function: Any) -> bool:
        name = getattr(getattr(function, "__code__", None), "co_name", None)
        return name == "_fused_forward" and function.__globals__["__name__"] == "trl.trainer.utils"

    found = inspect.unwrap(vars(module).get("forward"), stop=is_trls)  # type: ignore[arg-type]
    return getattr(found, "__func__", found) if is_trls(found) else None


def _fused_forwards(model: torch.nn.Module) -> dict[torch.nn.Module, Any]:
    return {module: function for module in model.modules() if (function := _fused_forward(module))}


def _cells(function: Any) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))


def calls_models_loss(trainer: Any) -> bool:
    """Whether the model's own forward computes the loss or the logits for it, and not a head of TRL's."""
    if not (classes := _classes(trainer)):
        return True
    return "SFTTrainer" in classes and (bool(trainer.label_smoother) or not _fused_forwards(trainer.model))


@contextmanager
def own_forwards(model: torch.nn.Module) -> Iterator[None]:
    """Takes TRL's forward off the model for now. Afterwards it wraps the forward that the model has then."""

    def put_back(module: torch.nn.Module, wrapper: Any, cell: Any) -> None:
        cell.cell_contents, module.forward = module.forward, wrapper

    with ExitStack() as stack:
        for module, function in _fused_forwards(model).items():
            if cell := _cells(function).get("original_forward"):
                stack.callback(put_back, module, vars(module).pop("forward"), cell)
                if getattr(cell.cell_contents, "__func__", None) is not type(module).forward:
                    module.forward = cell.cell_contents
        yield


def attach(trainer: Any, models: dict[str, torch.nn.Module]) -> list[PatchEntry]:
    """An entry for each head. Either all of them are Kernport's, or none."""
    if not _classes(trainer):
        return []

    def entries(roles: list[str], op: str, reason: str | None) -> list[PatchEntry]:
        outcome: dict[str, Any] = (
            {"reason": f"TRL's own code runs, because {reason}"} if reason else {"op": op}
        )
        return [
            PatchEntry(module=role, class_name=type(trainer).__name__, part="loss", **outcome)
            for role in roles
        ]

    if hasattr(trainer, "compute_ref_log_probs"):
        override(trainer, "compute_ref_log_probs", rounding_as_in_training()(trainer.compute_ref_log_probs))
    if reason := _why_unknown() or _why_replaced():
        return entries(["model"], "", reason)
    method: Any = getattr(getattr(trainer, "_compute_loss", None), "__func__", None)
    if method and _DIVERGENCE in method.__code__.co_names:
        code = _redirected(method, "", {_DIVERGENCE: divergence_loss})
        ours = FunctionType(code, method.__globals__, None, method.__defaults__, method.__closure__)
        override(trainer, "_compute_loss", MethodType(ours, trainer))
        return entries(["model"], "linear_jsd", None)
    heads = [
        (role, function) for role, model in models.items() for function in _fused_forwards(model).values()
    ]
    if not heads:
        return entries(["model"], "", "this trainer has no head that Kernport knows")
    options = ((_cells(each)["outputs"], _cells(each)["logit_scale"]) for _, each in heads)
    reasons = (why_not_ours(outputs.cell_contents, scale.cell_contents) for outputs, scale in options)
    if not (reason := next(filter(None, reasons), None)):
        # Whoever recomputes the layers to save memory wants no logits held either.
        head = LogProbs(low_memory=bool(trainer.args.gradient_checkpointing))
        for _, function in heads:
            # Where TRL has no Triton it would score the ignored tokens too.
            replacements = {"_ChunkedLogProbFunction": head, "_use_triton": lambda device: True}
            function.__code__ = _redirected(function, repr(head), replacements)
    return entries([role for role, _ in heads], "token_logprobs", reason)


def detach(models: dict[str, torch.nn.Module]) -> None:
    for model in models.values():
        for function in _fused_forwards(model).values():
            code = function.__code__
            function.__code__ = code.replace(
                co_names=tuple(name.rpartition(":")[2] for name in code.co_names)
            )


def _redirected(function: Any, variant: str, replacements: dict[str, Any]) -> CodeType:
    """Its code, which reads these in place of the globals of their names."""
    names = {name: f"{_PREFIX} {variant}:{name}" for name in replacements}
    function.__globals__.update({names[name]: value for name, value in replacements.items()})
    code: CodeType = function.__code__
    return code.replace(co_names=tuple(names.get(name, name) for name in code.co_names))


def why_rounding_must_stay(trainer: Any) -> str | None:
    """If the reference's log-probabilities were precomputed, and cannot be again."""
    if not (_classes(trainer) and getattr(trainer.args, "precompute_ref_log_probs", False)):
        return None
    is_lost = trainer.ref_model is None and trainer.state.global_step
    reason = "the reference was the untrained policy" if is_lost else _why_unknown()
    return reason and f"the reference's precomputed log-probabilities would round otherwise, and {reason}"


def precompute_again(trainer: Any, variant: str) -> None:
    """The constructor's precomputed log-probabilities of the reference must round as the policy's now do.

    TRL caches them by a hash of the weights, so `variant` joins that hash.
    """
    if not getattr(trainer, "precompute_ref_logps", False) or why_rounding_must_stay(trainer):
        return
    _salt_hash(trainer, variant)

    def again(dataset: Any, name: str, batch_size: int) -> Any:
        if isinstance(dataset, dict):
            return {key: again(each, key, batch_size) for key, each in dataset.items()}
        if dataset is None or not (columns := sorted(_REFERENCE_COLUMNS & {*dataset.column_names})):
            return dataset
        batch_size = trainer.args.precompute_ref_batch_size or batch_size
        return trainer._precompute_ref_logps(dataset.remove_columns(columns), name, batch_size)

    trainer.train_dataset = again(trainer.train_dataset, "train", trainer.args.per_device_train_batch_size)
    trainer.eval_dataset = again(trainer.eval_dataset, "eval", trainer.args.per_device_eval_batch_size)


def before_precomputing(trainer: Any, attach: Callable[[Any], None]) -> None:
    """For a trainer whose constructor is still running, and whose models are patched."""
    if not getattr(trainer, "precompute_ref_logps", False) or _why_unknown():
        return

    def precompute(*args: Any) -> Any:
        del trainer._precompute_ref_logps
        attach(trainer)
        _salt_hash(trainer, "run")
        return trainer._precompute_ref_logps(*args)

    trainer._precompute_ref_logps = precompute


def _salt_hash(trainer: Any, variant: str) -> None:
    stock = trainer._precompute_model_hash.partition(_PREFIX)[0]
    trainer._precompute_model_hash = stock + (variant and _PREFIX + variant)
