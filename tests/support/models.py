"""Real architectures, built tiny from their configs."""

import safetensors.torch
import torch
import transformers as tf

from support.weights import bits

tf.logging.set_verbosity_error()
tf.logging.disable_progress_bar()

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"moe_intermediate_size": 24, "num_experts": 5, "num_experts_per_tok": 2}
CAUSAL = tf.AutoModelForCausalLM


def _llava():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    return tf.LlavaConfig(
        text_config=tf.LlamaConfig(**SIZES),
        vision_config=tf.CLIPVisionConfig(
            **vision, num_attention_heads=2, image_size=8, patch_size=4
        ),
        image_token_id=63,
    )


FAMILIES = {
    "dense": (CAUSAL, lambda: tf.LlamaConfig(**SIZES)),
    "tied": (CAUSAL, lambda: tf.LlamaConfig(**SIZES, tie_word_embeddings=True)),
    "moe": (CAUSAL, lambda: tf.Qwen3MoeConfig(**SIZES, **EXPERTS, tie_word_embeddings=True)),
    "renamed moe": (CAUSAL, lambda: tf.MixtralConfig(**SIZES, num_local_experts=3)),
    "float32 router": (
        CAUSAL,
        lambda: tf.Glm4MoeConfig(
            **SIZES, moe_intermediate_size=24, n_routed_experts=4, num_experts_per_tok=2
        ),
    ),
    "vision": (tf.AutoModelForImageTextToText, _llava),
    "hybrid": (
        CAUSAL,
        lambda: tf.JambaConfig(
            **SIZES,
            num_experts=2,
            attn_layer_period=2,
            attn_layer_offset=1,
            mamba_d_state=4,
            use_mamba_kernels=False,
        ),
    ),
}


def build(family, dtype=torch.bfloat16):
    auto, config = FAMILIES[family]
    return auto.from_config(config(), dtype=dtype).eval()


def load(family, folder, **options):
    model, report = FAMILIES[family][0].from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def rearranged(*operations, sources=("q_proj.weight",), target="q_proj.weight"):
    """A dense model as if it had been loaded through a conversion of transformers' own."""
    model = build("dense")
    converter = tf.core_model_loading.WeightConverter
    model._weight_conversions = [converter(list(sources), target, list(operations))]
    return model


@torch.no_grad()
def nudge(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(0.03 * (torch.rand(parameter.shape) < 0.1))
    return model


def stored(folder):
    """The bits of every tensor in a folder's own files."""
    files = sorted(folder.glob("*.safetensors"))
    return bits({n: t for file in files for n, t in safetensors.torch.load_file(file).items()})


def held(model):
    return bits(model.state_dict())


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=torch.arange(3, 11)[None], use_cache=False).logits
