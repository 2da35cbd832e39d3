"""Plain layers in place of Transformer Engine's, with the same parameters. For their `--spec`."""

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.identity_op import IdentityOp


class TELayerNormColumnParallelLinear(ColumnParallelLinear):
    """Megatron Bridge knows this layer by its name."""

    def __init__(self, input_size, *arguments, **keywords):
        super().__init__(input_size, *arguments, **keywords)
        self.layer_norm_weight = torch.nn.Parameter(torch.ones(input_size))

    def forward(self, x):
        weight, epsilon = self.layer_norm_weight, self.config.layernorm_epsilon
        return super().forward(torch.nn.functional.rms_norm(x, weight.shape, weight, epsilon))


class PackedAttention(torch.nn.Module):
    def __init__(self, **_):
        super().__init__()

    def forward(self, query, key, value, *_, packed_seq_params, **__):
        lengths = packed_seq_params.cu_seqlens_q.diff().tolist()
        mask = torch.block_diag(*(torch.ones(n, n).tril() for n in lengths)).bool()
        by_head = [each.transpose(0, 1) for each in (query, key, value)]
        mixed = torch.nn.functional.scaled_dot_product_attention(*by_head, mask, enable_gqa=True)
        return mixed.transpose(0, 1).contiguous()


def spec(*_):
    layer = get_gpt_layer_local_spec(qk_layernorm=True, normalization="RMSNorm")
    parts = layer.submodules
    parts.input_layernorm = parts.pre_mlp_layernorm = IdentityOp
    parts.self_attention.submodules.linear_qkv = TELayerNormColumnParallelLinear
    parts.self_attention.submodules.core_attention = PackedAttention
    parts.mlp.submodules.linear_fc1 = TELayerNormColumnParallelLinear
    return layer
