"""A tiny random model of every type in transformers that predicts tokens, from generic sizes."""

import copy
import dataclasses
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY, _MAX_PARAMETERS = 128, 40_000_000
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    64: "hidden_size d_model n_embd embed_dim embedding_size emb_dim dim out_hidden_size "
    "word_embed_proj_dim projection_dim attention_hidden_size lru_width vision_output_dim "
    "projector_input_dim projector_output_dim",
    48: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim d_ff dff n_inner d_inner ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size shared_intermediate_size dim_ff",
    32: "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank o_lora_rank image_size",
    16: "head_dim d_head dim_head kv_channels v_head_dim global_head_dim qk_nope_head_dim index_head_dim "
    "linear_head_dim linear_key_head_dim "
    "linear_value_head_dim hidden_size_per_layer_input mamba_d_state state_size "
    "ssm_state_size mamba_chunk_size chunk_size qk_rope_head_dim patch_size",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads "
    "attention_heads num_key_value_heads linear_num_key_heads linear_num_value_heads index_n_heads "
    "linear_num_heads num_hidden_layers n_layer n_layers num_layers decoder_layers",
    2: "num_experts_per_tok moe_k moe_topk depth encoder_layers",
    1: "n_group topk_group first_k_dense_replace",
    0: "pad_token_id num_kv_shared_layers",
}  # fmt: skip
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}

CAUSAL_TYPES = sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
WRAPPERS = [
    "gemma3", "gemma4", "glm4v", "glm4v_moe", "internvl", "llama4", "llava", "mllama", "muse_glimmer",
    "paligemma", "qwen2_5_vl", "qwen2_vl", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe", "smolvlm",
]  # fmt: skip
UNBUILT = {
    "blt", "cohere_compass_text", "dbrx", "dots3_note", "dots3_note_text", "gemma3n", "gemma4_assistant",
    "gemma4_unified_assistant", "git", "kolibri1_1", "musicgen", "musicgen_melody", "qwen4_exp",
    "qwen4_exp_text",
}  # fmt: skip
"""They need sizes or inputs of their own, or another library."""


_DERIVED = "head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts"
_TOKENS = {"bos_token_id": 1, "eos_token_id": 2}


def _sections(*sections: int, **others: float) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [*sections], **others}
    return {"text_config": {"rope_parameters": rope}}


CHANGES: dict[str, dict[str, Any]] = {
    "big_bird": {"attention_type": "original_full"},  # to which a short call would switch it
    "dots1": {"n_shared_experts": 1},
    "glm4v": _sections(2, 3, 3),
    "glm4v_moe": _sections(2, 1, 1, partial_rotary_factor=0.5),
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "mllama": {"text_config": {"cross_attention_layers": [1]}},
    "qwen2_5_vl": _sections(2, 3, 3),
    "qwen2_vl": _sections(2, 3, 3),
    "reformer": {"is_decoder": True, "axial_pos_embds": False, "attn_layers": ["local"]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 7, "attn_layer_period": 2, "attn_layer_offset": 1},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def _settings(config_class: Any, changes: dict[str, Any]) -> dict[str, Any]:
    """For the sizes that it has a default for. It derives most others."""
    settings: dict[str, Any] = {}
    for field in dataclasses.fields(config_class):
        name, default = field.name, field.default
        if name in SIZES and (type(default) is int or name in _DERIVED):
            settings[name] = SIZES[name]
        elif name in _TOKENS:
            settings[name] = _TOKENS[name]
        elif "drop" in name and type(default) is float:
            settings[name] = 0.0
    for name, kind in config_class.sub_configs.items():
        if kind is transformers.AutoConfig:
            kind = type(getattr(config_class(), name))
        if hasattr(kind, "model_type"):
            settings[name] = {"model_type": kind.model_type, **_settings(kind, changes.get(name, {}))}
    return settings | {name: value for name, value in changes.items() if name not in config_class.sub_configs}


def tiny_model(model_type: str, *, with_images: bool = False, **changes: Any) -> Any:
    config_class = transformers.CONFIG_MAPPING[model_type]
    own = CHANGES.get(model_type, {})
    merged = {name: own[name] | each for name, each in changes.items() if isinstance(own.get(name), dict)}
    config = config_class(**_settings(config_class, own | changes | merged))
    kind = transformers.AutoModelForImageTextToText if with_images else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        if (count := kind.from_config(copy.deepcopy(config)).num_parameters()) > _MAX_PARAMETERS:
            raise ValueError(f"it still has {count} parameters")
    torch.manual_seed(0)
    model = kind.from_config(config)
    # The initial values, ones and zeros and tiny weights, would hide a wrong formula.
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model.train()
