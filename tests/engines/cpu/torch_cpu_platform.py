"""vLLM's CPU backend, with the operators that its CUDA wheel lacks written in torch.

SHIM_PACKED=1 imitates a real CPU build, which rearranges weights after loading.
"""

import os

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class Platform(CpuPlatform):
    simple_compile_backend = "eager"

    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # On x86, vLLM insists on Triton; elsewhere it has a plain runner.

    @classmethod
    def import_kernels(cls):
        pass


def op(function):
    setattr(torch.ops._C, function.__name__, function)
    return function


def spans(idx_mapping, query_start_loc):
    starts = query_start_loc.tolist()
    return zip(idx_mapping.tolist(), starts, starts[1:], strict=False)


@op
def init_cpu_memory_env(nodes):
    pass


@op
def get_scheduler_metadata(*_):
    return None


@op
def silu_and_mul(out, x):
    gate, up = x.chunk(2, -1)
    out.copy_(torch.nn.functional.silu(gate) * up)


@op
def rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox, *_):
    cos, sin = cos_sin_cache[positions].float().unsqueeze(1).chunk(2, -1)
    for x in (query, key):
        x = x.view(len(positions), -1, head_size)[..., : cos_sin_cache.shape[-1]]
        first, second = x.chunk(2, -1) if is_neox else (x[..., ::2], x[..., 1::2])
        a, b = first.float(), second.float()
        first.copy_(a * cos - b * sin)
        second.copy_(b * cos + a * sin)


@op
def gather_block_table_cpu(table, output, idx_mapping, num_blocks, _):
    for row, state in enumerate(idx_mapping.tolist()):
        output[row, : num_blocks[state]] = table[state, : num_blocks[state]]


@op
def compute_slot_mapping_cpu(table, slots, idx_mapping, starts, positions, size, enabled, pad):
    slots.fill_(pad)
    for state, start, end in spans(idx_mapping, starts) if enabled else ():
        at = positions[start:end]
        slots[start:end] = table[state, at // size] * size + at % size


@op
def compute_slot_mapping_kernel_impl(starts, positions, table, slots, size):
    """vLLM 0.24 has this in its place."""
    for row, start, end in spans(torch.arange(len(starts) - 1), starts):
        at = positions[start:end]
        slots[start:end] = table[row, at // size] * size + at % size


@op
def prepare_prefill_inputs_cpu(input_ids, _, idx_mapping, starts, tokens, prefill_len, computed):
    for state, start, end in spans(idx_mapping, starts):
        if (done := int(computed[state])) < prefill_len[state]:
            input_ids[start:end] = tokens[state, done : done + end - start]


@op
def prepare_pos_seq_lens_cpu(idx_mapping, starts, computed, positions, seq_lens):
    seq_lens.zero_()
    for row, (state, start, end) in enumerate(spans(idx_mapping, starts)):
        seq_lens[row] = length = int(computed[state]) + end - start
        positions[start:end] = torch.arange(length - (end - start), length)


@op
def combine_sampled_and_draft_tokens_cpu(
    input_ids, idx_mapping, last, starts, seq_lens, prefill_len, *_
):
    for row, (state, _, end) in enumerate(spans(idx_mapping, starts)):
        if seq_lens[row] > prefill_len[state]:
            input_ids[end - 1] = int(last[state])
    return starts[1 : len(idx_mapping) + 1].long() - 1


@op
def post_update_cpu(
    idx_mapping, computed, last, counts, sampled, num_sampled, rejected, starts, tokens, total
):
    for row, state in enumerate(idx_mapping.tolist()):
        if state < 0:
            continue
        for token in sampled[row, : num_sampled[row]].tolist():
            last[state] = tokens[state, total[state]] = token
            total[state] += 1
            if counts is not None:
                counts[state, token] += 1
        computed[state] += (0 if starts is None else starts[row + 1] - starts[row]) - rejected[row]


@op
def get_prompt_logprobs_token_ids_cpu(count, starts, idx_mapping, computed, tokens):
    out = torch.zeros(count, dtype=torch.int64)
    for state, start, end in spans(idx_mapping, starts):
        following = tokens[state, int(computed[state]) + 1 :][: end - start]
        out[start : start + len(following)] = following
    return out


@op
def gumbel_sample_cpu(logits, idx_mapping, temperature, seeds, positions, apply_temperature, *_):
    chosen = []
    for row, state, position in zip(
        logits.float(), idx_mapping.tolist(), positions.tolist(), strict=True
    ):
        if heat := float(temperature[state]):
            generator = torch.Generator().manual_seed(hash((int(seeds[state]), position)) % 2**63)
            noise = torch.empty_like(row).exponential_(generator=generator).log()
            row = (row / heat if apply_temperature else row) - noise
        chosen.append(row.argmax())
    return torch.stack(chosen)


@op
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_):
    size, count = key_cache.shape[2], min(len(slots), len(key))
    real = slots[:count] >= 0
    slots = slots[:count][real]
    key_cache[slots // size, :, slots % size] = key[:count][real]
    value_cache[slots // size, :, slots % size] = value[:count][real]


@op
def cpu_attention_with_kv_cache(
    query, keys, values, output, starts, seq_lens, scale, causal, alibi, window, table, *more
):
    assert (causal, alibi) == (True, None)
    assert window == -1 or window >= seq_lens.max()
    sinks = more[2]
    starts = starts.tolist()
    for blocks, length, start, end in zip(
        table, seq_lens.tolist(), starts, starts[1:], strict=False
    ):
        blocks = blocks[: -(-length // keys.shape[2])]
        k, v = (
            c[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length].float()
            for c in (keys, values)
        )
        mask = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        q = query[start:end].transpose(0, 1)[None].float()
        if sinks is not None:
            # A sink is one more key, with a given score and a value of zeros.
            k, v = (torch.nn.functional.pad(each, (0, 0, 0, 1)) for each in (k, v))
            scores = torch.where(mask, 0, -torch.inf).expand(len(sinks), -1, -1)
            mask = torch.cat([scores, sinks.float()[:, None, None].expand(-1, end - start, 1)], -1)
        result = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, mask, scale=scale, enable_gqa=True
        )
        output[start:end] = result[0].transpose(0, 1)


@op
def mla_decode_kvcache(out, query, cache, scale, table, seq_lens):
    for row, length in enumerate(seq_lens.tolist()):
        latent = cache[table[row, : -(-length // cache.shape[1])]].flatten(0, -2)[:length].float()
        out[row] = (query[row].float() @ latent.T * scale).softmax(-1) @ latent[:, : out.shape[-1]]


def arrange(weight):
    """With SHIM_PACKED, like the real operator, this moves the values and keeps the shape."""
    return weight.flip(-2) if os.environ.get("SHIM_PACKED") else weight


@op
def causal_conv1d_weight_pack(weight):
    """vLLM calls this only on CPUs with AVX-512 BF16."""
    return weight.t().contiguous().view(weight.shape)


@op
def prepack_moe_weight(weight, output, isa):
    output.copy_(arrange(weight))


@op
def cpu_fused_moe(out, x, w13, w2, w13_bias, w2_bias, weights, ids, skip_weighted, act, isa):
    assert (act, w13_bias, skip_weighted) == ("silu", None, False)
    total = torch.zeros(out.shape)
    for expert in ids.unique().tolist():
        rows, slots = (ids == expert).nonzero(as_tuple=True)
        gate, up = (x[rows] @ arrange(w13[expert]).T).chunk(2, -1)
        total[rows] += (
            (torch.nn.functional.silu(gate) * up)
            @ arrange(w2[expert]).T
            * weights[rows, slots, None]
        )
    out.copy_(total)


if os.environ.get("SHIM_PACKED"):
    # As in a real CPU build, oneDNN keeps a packed copy, and vLLM empties the parameter.
    packed = {}

    @op
    def create_onednn_mm_handler(weight, _):
        packed[handle := max(packed, default=0) + 1] = weight.t().clone()
        return handle

    @op
    def release_dnnl_matmul_handler(handle):
        packed.pop(int(handle), None)

    @op
    def onednn_mm(output, x, bias, handle):
        output.copy_(torch.nn.functional.linear(x, packed[int(handle)], bias).view_as(output))
