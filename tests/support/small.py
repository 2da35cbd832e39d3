"""Any family of transformers, shrunk to sizes that blocks of 128 divide."""

import copy
import warnings

import torch
import transformers as tf
from transformers.models.auto import modeling_auto

GENERATORS = {
    **dict.fromkeys(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, tf.AutoModelForCausalLM),
    **dict.fromkeys(
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, tf.AutoModelForImageTextToText
    ),
}
_LAYERS = 4
_SIZES = {
    512: "vocab_size vocab_size_per_layer_input",
    256: "hidden_size d_model n_embd out_hidden_size projection_dim embed_dim "
    "projector_input_dim projector_output_dim vision_output_dim",
    384: "intermediate_size ffn_dim ffn_hidden_size intermediate_size_mlp n_inner d_ff",
    128: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size head_dim "
    "q_lora_rank moe_shared_expert_intermediate_size expert_ffn_hidden_size "
    "hidden_size_per_layer_input",
    2: "num_attention_heads num_key_value_heads num_heads n_head num_experts_per_tok depth "
    "num_experts_per_token moe_topk top_k_experts linear_num_key_heads linear_num_value_heads",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts "
    "num_hidden_layers n_layer num_layers",
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups",
    0: "num_kv_shared_layers",
}
SIZES = {key: size for size, keys in _SIZES.items() for key in keys.split()}


# What releases have in their configs and engines read, though transformers does not save it.
_IN_RELEASES = {
    "deepseek_v3": {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "glm4_moe": {"head_dim": 128},
    "glm4v_moe_text": {"head_dim": 128},
    "minimax_m2": {"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True},
    "qwen3_vl_moe_text": {"norm_topk_prob": True, "moe_intermediate_size": 256},
}


def _shrunk(fields):
    layers, made = fields.get("num_hidden_layers"), {}
    for key, value in fields.items():
        if isinstance(value, dict) and "model_type" in value:
            value = _shrunk(value)
        elif (
            key in SIZES
            and type(value) is int
            and not (key == "head_dim" and "kv_lora_rank" in fields)
        ):
            value = SIZES[key]
        elif isinstance(value, list) and len(value) == layers:
            kinds = [each for at, each in enumerate(value) if each not in value[:at]]
            value = (kinds * _LAYERS)[:_LAYERS]
        elif key.endswith(("token_id", "token_index")) and type(value) is int:
            value %= 512
        elif key == "per_layer_config":
            value = {}
        elif key in ("deepstack_visual_indexes", "fullatt_block_indexes"):
            value = [0]
        made[key] = value
    if "mamba_expand" in made and "mamba_d_head" in made:
        made |= {"mamba_n_heads": 4, "mamba_d_head": 128}
    if "mamba_num_heads" in made:
        made |= {"mamba_num_heads": 4, "mamba_head_dim": 128}
    return made | _IN_RELEASES.get(made.get("model_type"), {})


def small_model(family, **more):
    """Return None if the family cannot be built small in this way."""
    auto = GENERATORS[family]
    try:
        with warnings.catch_warnings(action="ignore"):
            usual = tf.AutoConfig.for_model(family)
            config = type(usual).from_dict(_shrunk(usual.to_dict()) | more)
            with torch.device("meta"):
                if auto.from_config(copy.deepcopy(config)).num_parameters() > 30e6:
                    return None
            torch.manual_seed(0)
            return auto.from_config(config, dtype=torch.bfloat16)
    except Exception:
        return None
