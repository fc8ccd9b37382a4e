"""The models and batches of the training steps. Weights and tokens are random, and alike for every peer."""

import random
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import transformers

IGNORED = -100
_SHORTEST_DOCUMENT, _LONGEST_DOCUMENT, _PROMPT_SHARE = 128, 1024, 0.6
_IMAGE_TOKEN, _TOKENS_PER_IMAGE = 3, 256


@dataclass(frozen=True, kw_only=True)
class Workload:
    model_type: str
    hidden: int
    layers: int
    vocabulary: int
    batch: int
    tokens: int
    config: dict[str, Any] = field(default_factory=dict)
    """The model's other settings."""
    dtype: torch.dtype = torch.bfloat16
    autocast: bool = False
    packed: bool = False
    """A row holds several documents, and only the end of each has labels."""
    lora: bool = False
    checkpointing: bool = False
    varying: bool = False
    """Each step has a length that no step before it had."""
    vision: dict[str, Any] | None = None
    """For Gemma 3's vision tower, which gets as many layers. Each row then starts with an image."""

    def model(self, device: str, **settings: Any) -> Any:
        sizes = {
            "hidden_size": self.hidden,
            "num_hidden_layers": self.layers,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": self.tokens,
            "use_cache": False,
            **self.config,
        }
        if self.vision:
            vision = {"num_hidden_layers": self.layers, **self.vision}
            sizes = {"text_config": sizes, "vision_config": vision, "image_token_index": _IMAGE_TOKEN}
        config = transformers.AutoConfig.for_model(self.model_type, **sizes)
        torch.manual_seed(0)
        with torch.device(device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=self.dtype, **settings)
            if self.vision:  # it starts at zero, and a norm's gradient at zero overflows
                torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.02)
            if self.checkpointing:
                model.gradient_checkpointing_enable()
            if self.lora:
                import peft

                model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
        return model.train()

    def inputs(self, device: str, step: int = 0) -> dict[str, torch.Tensor]:
        if self.varying:
            return replace(self, varying=False, tokens=max(2, self.tokens - 1 - 3 * step)).inputs(
                device, step
            )
        ids = torch.randint(
            self.vocabulary, (self.batch, self.tokens), generator=torch.Generator().manual_seed(step)
        )
        inputs = {"input_ids": ids, "labels": ids}
        if self.packed:
            lengths, draw = [0], random.Random(step)
            while (left := self.tokens - sum(lengths)) > 0:
                lengths.append(min(left, draw.randint(_SHORTEST_DOCUMENT, _LONGEST_DOCUMENT)))
            is_prompt = torch.cat([torch.arange(length) < _PROMPT_SHARE * length for length in lengths])
            inputs["position_ids"] = torch.cat([torch.arange(length) for length in lengths]).repeat(
                self.batch, 1
            )
            inputs["labels"] = ids.masked_fill(is_prompt, IGNORED)
        if self.vision:
            is_image = (torch.arange(self.tokens) < _TOKENS_PER_IMAGE).expand_as(ids)
            ids, side = ids.clamp(min=_IMAGE_TOKEN + 1), self.vision["image_size"]
            pixels = torch.randn(self.batch, 3, side, side, generator=torch.Generator().manual_seed(0))
            inputs = {
                "input_ids": ids.masked_fill(is_image, _IMAGE_TOKEN),
                "labels": ids.masked_fill(is_image, IGNORED),
                "token_type_ids": is_image.long(),
                "pixel_values": pixels.to(self.dtype),
            }
        return {name: tensor.to(device) for name, tensor in inputs.items()}


def _heads(count: int, shared: int, width: int) -> dict[str, Any]:
    return {"num_attention_heads": count, "num_key_value_heads": shared, "head_dim": width}


_LLAMA_1B = Workload(
    model_type="llama", hidden=2048, layers=16, vocabulary=128256, batch=4, tokens=2048,
    config={"intermediate_size": 8192, "tie_word_embeddings": True, **_heads(32, 8, 64)},
)  # fmt: skip
_LLAMA_8B = Workload(
    model_type="llama", hidden=4096, layers=8, vocabulary=128256, batch=2, tokens=4096,
    config={"intermediate_size": 14336, "tie_word_embeddings": False, **_heads(32, 8, 128)},
)  # fmt: skip
_QWEN3 = Workload(
    model_type="qwen3", hidden=2048, layers=14, vocabulary=151936, batch=4, tokens=2048,
    config={"intermediate_size": 6144, "tie_word_embeddings": True, **_heads(16, 8, 128)},
)  # fmt: skip
_QWEN3_MOE = Workload(
    model_type="qwen3_moe", hidden=2048, layers=4, vocabulary=151936, batch=2, tokens=4096,
    config={
        "num_experts": 128, "moe_intermediate_size": 768, "num_experts_per_tok": 8,
        "tie_word_embeddings": False, **_heads(32, 4, 128),
    },
)  # fmt: skip

WORKLOADS = {
    "dense-1b": _LLAMA_1B,
    "dense-8b": _LLAMA_8B,
    "mixed": replace(_QWEN3, dtype=torch.float32, autocast=True),
    "packed": replace(_QWEN3, batch=1, tokens=8192, packed=True),
    "lora": replace(_LLAMA_8B, batch=4, tokens=2048, autocast=True, lora=True),
    "moe": _QWEN3_MOE,
}
"""The default ones."""

ARCHITECTURES = {
    "gemma3": Workload(
        model_type="gemma3", hidden=2560, layers=6, vocabulary=262208, batch=4, tokens=2048,
        config={"intermediate_size": 10240, "sliding_window": 1024, **_heads(8, 4, 256)},
        vision={
            "hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "image_size": 896,
            "patch_size": 14, "vision_use_head": False,
        },
    ),
    "glm4": Workload(
        model_type="glm4", hidden=4096, layers=8, vocabulary=151552, batch=2, tokens=4096,
        config={"intermediate_size": 13696, "pad_token_id": 0, **_heads(32, 2, 128)},
    ),
    "olmo3": Workload(
        model_type="olmo3", hidden=4096, layers=8, vocabulary=100278, batch=2, tokens=4096,
        config={"intermediate_size": 11008, "num_attention_heads": 32, "num_key_value_heads": 32},
    ),
}  # fmt: skip
"""Other forms of the norms, the MLP, the rotation and the loss, at the widths of a released model."""
