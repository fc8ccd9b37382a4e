"""The calls and the peers of each table in docs/benchmarks.md."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import kernport
from kernport import Benchmark, OpSpec

Call = tuple[OpSpec[..., Any], Benchmark]

_ALL = ("eager", "compile", "liger", "flaggems")
_WITHOUT_FLAGGEMS = ("eager", "compile", "liger")
_OF_GENERAL_OPS = ("eager", "flaggems")


@dataclasses.dataclass(frozen=True)
class Table:
    calls: Sequence[Call]
    peers: Sequence[str]
    on_host: bool = False
    """Wall time of warm calls, in place of device time."""

    def peers_of(self, call: Call) -> list[str]:
        """FlagGems tunes a general op for minutes at each shape, so it gets only the op's first."""
        spec, benchmark = call
        is_left_out = self.peers is _OF_GENERAL_OPS and spec.name != "sum" and benchmark != spec.benchmarks[0]
        return [peer for peer in self.peers if not (peer == "flaggems" and is_left_out)]


def _listed(ops: str) -> list[Call]:
    """The specs' own shapes, which `kernport bench` times too."""
    specs = [kernport.get_op(op).spec for op in ops.split()]
    return [(spec, benchmark) for spec in specs for benchmark in spec.benchmarks]


def _at(
    ops: str, shapes: str, dtype: torch.dtype = torch.bfloat16, dim: int = -1, **variant: Any
) -> list[Call]:
    return [
        (spec, Benchmark(shape=tuple(map(int, shape.split("x"))), dtype=dtype, dim=dim, variant=variant))
        for spec in (kernport.get_op(op).spec for op in ops.split())
        for shape in shapes.split()
    ]


def _built_by(example: Any, calls: Sequence[Call]) -> list[Call]:
    return [(dataclasses.replace(spec, example=example), benchmark) for spec, benchmark in calls]


def _classes_along_dim(logits: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return logits, torch.randint(logits.shape[dim], logits.select(dim, 0).shape, device=logits.device)


def _sparsely_masked(x: Tensor, dim: int, share: float) -> tuple[Tensor, Tensor]:
    return x, torch.rand(x.shape, device=x.device) < share


def _masked(query: Tensor, dim: int, mask: str) -> tuple[Tensor, ...]:
    batch, _, length, _ = query.shape
    at = torch.arange(length, device=query.device)
    kept = at < torch.linspace(length // 2, length, batch, device=query.device).view(-1, 1, 1, 1)
    masks = {
        "padding": kept,
        "causal+padding": kept & (at <= at[:, None]),
        "random": torch.rand(batch, 1, length, length, device=query.device) < 0.5,
    }
    return query, *(torch.randn_like(query).requires_grad_() for _ in "kv"), masks[mask]


_SOFTMAXES, _FLOAT32 = "log_softmax softmax", torch.float32
_SAMPLED_REDUCTIONS = "sum argmax var_mean"
_QWEN3_EXPERTS: dict[str, Any] = {"width": 768, "experts": 128, "top_k": 8}

TABLES = {
    "training": Table(
        _listed("layer_norm rms_norm cross_entropy kl_div jsd swiglu add_rms_norm geglu rope"), _ALL
    ),
    "linear": Table(_listed("linear_cross_entropy linear_jsd"), _WITHOUT_FLAGGEMS),
    "softmaxes": Table(_listed(_SOFTMAXES), _ALL),
    "general": Table(
        _listed("sum amax argmax var_mean vector_norm any count_nonzero masked_fill triu")
        + _listed("index_select gather index_add kron"),
        _OF_GENERAL_OPS,
    ),
    "products": Table(_listed("mm addmm bmm mv scaled_mm scaled_dot_product_attention"), _OF_GENERAL_OPS),
    "images": Table(
        _listed("conv2d batch_norm instance_norm weight_norm upsample_nearest2d upsample_bicubic2d_aa")
        + _at("batch_norm", "64x128x56x56", torch.float16)
        + _at("batch_norm", "64x128x56x56", torch.float16, channels_last=True),
        _OF_GENERAL_OPS,
    ),
    "general-rest": Table(
        _listed("mean prod max min argmin all moe_sum index index_put scatter masked_select nonzero")
        + _listed("select_scatter vstack conj_physical randperm")
        + _built_by(_sparsely_masked, _at("masked_select", "8192x8192", share=0.001)),
        ["eager"],
    ),
    "general-other": Table(
        _at("sum amax argmax var_mean vector_norm", "8192x8192", _FLOAT32, dim=1)
        + _at(_SAMPLED_REDUCTIONS, "20000x5120 2048x50257 16384x4099 65536x1001")
        + _at(_SAMPLED_REDUCTIONS, "64x1024x1024 512x400x256", dim=1)
        + _at(_SAMPLED_REDUCTIONS, "1000x65536 200x262144", dim=0),
        ["eager"],
    ),
    "products-default": Table(
        _at("mm", "8192x768", columns=50257, layout="nt")
        + _at("mm", "4096x4095 4096x4092", columns=4096)
        + _at("mm", "1023x1023")
        + [
            call
            for mask in ("causal+padding", "padding", "random")
            for call in _built_by(_masked, _at("scaled_dot_product_attention", "4x16x2048x128", mask=mask))
        ],
        ["eager"],
    ),
    "linear-other": Table(
        _at("linear_cross_entropy", "32768x2048", classes=32000)
        + _at("linear_cross_entropy", "8192x768 2048x768", classes=50257)
        + _at(
            "linear_cross_entropy",
            "8192x2048 4096x4096 2048x4096 1024x2048 512x2048 256x4096",
            classes=128256,
        )
        + _at("linear_cross_entropy", "8192x4096", classes=128256, ignored=0.6)
        + _at("linear_jsd", "256x2048", classes=128256),
        _WITHOUT_FLAGGEMS,
    ),
    "logprobs": Table(
        _at("token_logprobs", "8192x2048 1024x2048", classes=151936, entropy=True)
        + _at("token_logprobs", "8192x4096", classes=128256, entropy=True)
        + _at("token_logprobs", "8192x2048 1024x2048", classes=151936, entropy=True, low_memory=True)
        + _at("token_logprobs", "8192x4096", classes=128256, entropy=True, low_memory=True)
        + _at("token_logprobs", "8192x2304", classes=256000, entropy=True)
        + _at("token_logprobs", "32768x2048", classes=151936, entropy=True),
        ["compile", "compile-tuned", "trl"],
    ),
    "experts": Table(
        _at("moe_experts", "8192x2048 32768x2048", **_QWEN3_EXPERTS)
        + _at("moe_experts", "8192x4096", width=14336, experts=8, top_k=2)
        + _at("moe_experts", "8192x2048 32768x2048", **_QWEN3_EXPERTS, skewed=True)
        + _at("moe_experts", "1024x2048", **_QWEN3_EXPERTS)
        + _at("moe_experts", "8192x2048", width=512, experts=256, top_k=8)
        + _at("moe_experts", "8192x2880", width=2880, experts=32, top_k=4, gpt_oss=True),
        _WITHOUT_FLAGGEMS,
    ),
    "grouped": Table(
        _listed("grouped_mm") + _at("grouped_mm", "16384x4096", columns=14336, groups=8), ["eager"]
    ),
    "training-other": Table(
        _at("layer_norm", "32768x768 65536x384 8192x1600 4096x12288")
        + _at("layer_norm", "8192x1001", _FLOAT32)
        + _at("rms_norm", "8192x2048 8192x5120 4096x16384 512x4096 1024x65536")
        + _at("add_rms_norm", "8192x3584")
        + _at("cross_entropy", "4096x50257 65536x1000 1048576x21 64x128256")
        + _at("cross_entropy", "2048x151936", _FLOAT32)
        + _at("kl_div jsd", "4096x32000")
        + _at("jsd", "2048x50257", _FLOAT32)
        + _at("swiglu", "4096x11008")
        + _at("rope", "8x2048x16x64 4x2048x32x80"),
        _WITHOUT_FLAGGEMS,
    ),
    "classes-in-dim-1": Table(
        _built_by(
            _classes_along_dim,
            _at("cross_entropy", "16x21x256x256 4x32000x1024", dim=1)
            + _at("cross_entropy", "8x150x128x128", _FLOAT32, dim=1),
        ),
        ["eager", "compile"],
    ),
    "softmaxes-other": Table(
        _at(_SOFTMAXES, "1048576x21 524288x77 262144x197 524288x128 65536x1000 8192x12345 4096x50257")
        + _at(_SOFTMAXES, "2048x151936 64x128256")
        + _at(_SOFTMAXES, "32768x1024 4096x32000 1024x128256", _FLOAT32)
        + _at(_SOFTMAXES, "16x4096x1024 16x21x65536 512x197x197", dim=1),
        _ALL,
    ),
    "host": Table(
        _at("softmax layer_norm rms_norm sum gather", "8x1024") + _at("layer_norm", "4096x1024", _FLOAT32),
        ["eager"],
        on_host=True,
    ),
    "host-peers": Table(_at("softmax", "8x1024"), _ALL, on_host=True),
}
