"""Vocab-parallel token_logprobs. The ranks merge their statistics, and each keeps its own logits."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernport.dispatch.operator import Operator
from kernport.integrations.distributed.shards import from_local, share_a_mesh, with_version_check
from kernport.integrations.distributed.vocabulary import Layout, all_gather, local_part
from kernport.records import FLOAT_DTYPES, Options, Tensors
from kernport.specs.linear_losses import token_stats
from kernport.specs.linear_losses.token_logprobs import Settings, check_call, present
from kernport.specs.linear_losses.token_stats import TokenStats


def call(operator: Operator[..., Any], token: str, tensors: Tensors, options: Options) -> Any:
    *head, target = tensors
    *leading, _keeps, held_bytes, asked = options
    if not share_a_mesh(head) or head[0].dtype not in FLOAT_DTYPES:
        return NotImplemented
    check_call(*tensors)
    settings = Settings(*leading)
    local = local_part(head, target, settings.ignore_index)
    settings = settings._replace(shard=(local.layout.first_class, local.layout.n_classes))
    results = _sharded(
        operator, token, local.layout, settings, (True, held_bytes, asked), *local.head, local.target
    )
    if local.kept:
        results = map(local.kept.scatter, results)
    placed = (from_local(each, local.layout.mesh, local.by_target, target.shape) for each in results)
    return present(tuple(with_version_check(each, head) for each in placed), options)


class _ShardedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, operator: Operator[..., Any], token: str, layout: Layout, settings: Settings,
        others: Options, input: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor,
    ) -> Tensors:  # fmt: skip
        tensors = input, weight, bias, target
        *_, stats, logits, _ = operator.run_stage(operator.spec.forward, token, tensors, (*settings, *others))
        merged = token_stats.merge(TokenStats(*all_gather(stats.unbind(1), layout)), settings.transform)
        ctx.save_for_backward(*tensors, torch.stack([*merged], 1), logits)
        needs = tuple(each is not None and each.requires_grad for each in (input, weight, bias))
        ctx.call = operator, token, (*settings, needs, False)
        counted = target.flatten() != settings.ignore_index
        results = token_stats.results(merged, counted, layout.n_classes, settings.transform)
        return tuple(each.view(target.shape).clone() for each in results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> Tensors:
        operator, token, options = ctx.call
        gradients = operator.run_stage(
            operator.spec.backward, token, (*upstream, *ctx.saved_tensors), options
        )
        return (None,) * 5 + (*gradients, None)


_sharded: Any = _ShardedLogprobs.apply
