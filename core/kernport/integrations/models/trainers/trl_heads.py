"""Kernport's ops behind the signatures of TRL's two heads."""

import inspect
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernport.integrations.models.calls import left_to
from kernport.ops import linear_jsd, token_logprobs
from kernport.specs.cross_entropy.formulas import is_valid_softcap

_OUTPUTS = {"log_probs", "entropy", "mean_logits", "is_top1"}


def why_not_ours(outputs: tuple[str, ...] = (), *scales: float) -> str | None:
    if unknown := sorted({*outputs} - _OUTPUTS):
        return f"the trainer asks for {unknown[0]}"
    return None if all(map(is_valid_softcap, scales)) else "the logit scale is not positive"


@dataclass(frozen=True)
class LogProbs:
    """For `ChunkedLogProbFunction`. TRL has dropped the ignored tokens, and gathered a sharded head."""

    low_memory: bool

    def apply(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, temperature: float,
        chunk_size: int, softcap: float | None, logit_scale: float, outputs: tuple[str, ...],
        support_ids: Tensor | None, score_ids: Tensor | None, *vocab_size: int | None,
    ) -> Any:  # fmt: skip
        reason = why_not_ours(outputs, logit_scale)
        if support_ids is not None or score_ids is not None:
            reason = "the call has support_ids or score_ids"
        if reason:
            stock = sys.modules["trl.trainer.utils"]._ChunkedLogProbFunction
            return left_to(stock.apply, "token_logprobs", reason)(
                hidden, weight, bias, targets, temperature, chunk_size, softcap, logit_scale, outputs,
                support_ids, score_ids, *vocab_size,
            )  # fmt: skip
        hidden, weight, bias = _operands(hidden, weight, bias, *vocab_size)
        found = token_logprobs(
            hidden, weight, targets, linear_bias=bias, temperature=temperature, logit_scale=logit_scale,
            softcap=softcap, entropy="entropy" in outputs, top1="is_top1" in outputs,
            mean_logit="mean_logits" in outputs, low_memory=self.low_memory, max_targets=len(targets),
        )  # fmt: skip
        mean_logits = None if found.mean_logit is None else found.mean_logit.detach()
        return found.logprobs, found.entropy, None, mean_logits, found.top1, None


def divergence_loss(*args: Any, **kwargs: Any) -> Any:
    """For `_chunked_divergence_loss`: the loss, the sum of the student's entropy, and the count of tokens."""
    home = sys.modules["trl.trainer.distillation_trainer"]
    bound = inspect.signature(home._chunked_divergence_loss).bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    if reason := why_not_ours((), given["student_logit_scale"], given["teacher_logit_scale"]):
        return left_to(home._chunked_divergence_loss, "linear_jsd", reason)(*args, **kwargs)
    options: dict[str, Any] = {name: given[name] for name in ("beta", "temperature")}
    for model in "student", "teacher":
        parameters = given[f"{model}_lm_head_weight"], given[f"{model}_lm_head_bias"]
        has_gradient = model == "student" and torch.is_grad_enabled()
        with (
            sys.modules["trl.trainer.utils"].maybe_gather_lm_head_ctx(*parameters),
            torch.set_grad_enabled(has_gradient),
        ):
            operands = _operands(given[f"{model}_hidden_states"], *parameters, given.get("vocab_size"))
        for name, tensor in zip(("input", "weight", "bias"), operands, strict=True):
            options[f"{model}_{name}"] = tensor if has_gradient or tensor is None else tensor.detach()
        options[f"{model}_logit_scale"] = given[f"{model}_logit_scale"]
        options[f"{model}_softcap"] = given[f"{model}_final_logit_softcapping"]
    is_counted, divisor = given["completion_mask"] != 0, given["num_items_in_batch"]
    mean, entropy = linear_jsd(
        **options, labels=is_counted.long(), ignore_index=0, dtype=torch.float32, entropy=True
    )
    count = is_counted.sum()
    loss = mean.where(count > 0, 0)
    return (
        loss if divisor is None else loss * count / torch.as_tensor(divisor).to(loss.device),
        entropy.sum(),
        count,
    )


def _operands(hidden: Tensor, weight: Any, bias: Any, vocab_size: int | None = None) -> tuple[Any, ...]:
    """TRL computes in autocast's dtype, or else in that of the hidden states."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype

    def whole(parameter: Any) -> Any:
        parameter = parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter
        cast = (parameter if vocab_size is None else parameter[:vocab_size]).to(dtype)
        # ZeRO-3 empties the parameter before the backward, and a view keeps what was gathered. Others get
        # none: its gradient is a view too, to which autograd cannot add a tied embedding's in place.
        return cast.view_as(cast) if hasattr(cast, "ds_id") else cast

    return hidden.to(dtype), whole(weight), None if bias is None else whole(bias)
