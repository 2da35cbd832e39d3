"""A synthetic training run whose first checkpoint a server starts from."""

import safetensors.torch
import torch
import transformers as tf

import weightpulse as wp
from support.weights import clone

SIZES = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
}
FAMILIES = {
    "dense": lambda **more: tf.Qwen3Config(**SIZES | more),
    "tied": lambda **more: tf.Qwen3Config(**SIZES | more, tie_word_embeddings=True),
    "llama": lambda **more: tf.LlamaConfig(**SIZES | more, attention_bias=True),
    "plain_llama": lambda **more: tf.LlamaConfig(**SIZES | more, tie_word_embeddings=True),
    "moe": lambda **more: tf.Qwen3MoeConfig(
        **SIZES | {"moe_intermediate_size": 64} | more, num_experts=4, num_experts_per_tok=2
    ),
    "mla": lambda **more: tf.DeepseekV3Config(
        **{name: size for name, size in SIZES.items() if name != "head_dim"}
        | {"num_key_value_heads": 4, "first_k_dense_replace": 2}
        | more,
        q_lora_rank=None,
        moe_layer_freq=1,
        max_position_embeddings=8192,
        rope_parameters={
            "rope_type": "yarn",
            "factor": 2.0,
            "original_max_position_embeddings": 4096,
        },
    ),
    "gpt-oss": lambda **more: tf.GptOssConfig(
        **SIZES | more, num_local_experts=4, num_experts_per_tok=2, sliding_window=2048
    ),
    "mamba2": lambda: tf.Mamba2Config(
        vocab_size=512, hidden_size=128, num_hidden_layers=2, num_heads=8, head_dim=32, n_groups=2
    ),
    "qwen3.5": lambda: tf.Qwen3_5TextConfig(
        **SIZES | {"head_dim": 128},
        layer_types=["linear_attention", "full_attention"],
        linear_num_key_heads=2,
        linear_num_value_heads=4,
    ),
}


def save_model(family, folder, **sizes):
    torch.manual_seed(0)
    model = tf.AutoModelForCausalLM.from_config(FAMILIES[family](**sizes), dtype=torch.bfloat16)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter += 0.1 * torch.randn(parameter.shape)
    model.save_pretrained(folder)
    return folder


def save_quantized(model, recipe, folder):
    """The rollout checkpoint for the one in `model`."""
    with wp.Publisher(f"memory://{folder}", quantize=recipe) as publisher:
        publisher.publish(tf.AutoModelForCausalLM.from_pretrained(model), 0)
        wp.sync(f"memory://{folder}", folder)
    return folder


class Run:
    """Its first version is the checkpoint in `model`."""

    def __init__(self, model, url, codec="absolute", without=None, **options):
        """The stream leaves out the tensors with `without` in their names."""
        first = safetensors.torch.load_file(model / "model.safetensors")
        self.url = url
        self.first = {name: t for name, t in first.items() if not without or without not in name}
        self.weights = clone(self.first)
        self.publisher = wp.Publisher(url, codec=codec, background=False, **options)
        self.publish()

    def publish(self):
        return self.publisher.publish(self.weights, 0).sequence

    def step(self):
        for tensor in self.weights.values():
            flat = tensor.view(-1)
            flat[torch.randint(len(flat), (1 + len(flat) // 100,))] *= 1.25
        return self.publish()

    def go_back(self):
        """A fresh start is then the reference."""
        self.weights = clone(self.first)
        return self.publish()
