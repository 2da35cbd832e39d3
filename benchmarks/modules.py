"""What publishing a module costs beside publishing its state dict. The weights are synthetic."""

import functools
from collections.abc import Callable

import torch
import transformers

import weightpulse
from measure import Row, machine, print_table, timed, with_peak

ROUNDS = 15
SIZES = {"vocab_size": 32000, "hidden_size": 512, "num_attention_heads": 8, "head_dim": 64}
CONFIGS = {
    "dense, tied": transformers.LlamaConfig(
        **SIZES, num_hidden_layers=24, intermediate_size=2048, tie_word_embeddings=True
    ),
    "MoE, 32 experts of 0.8 MB": transformers.Qwen3MoeConfig(
        **SIZES, num_hidden_layers=8, num_experts=32, moe_intermediate_size=256
    ),
}


def measure(name: str, config: transformers.PreTrainedConfig) -> Row:
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    forms: dict[str, Callable[[], object]] = {"state": model.state_dict, "module": lambda: model}
    publishers = {form: weightpulse.Publisher(f"memory://{name}{form}") for form in forms}

    def publish(form: str) -> weightpulse.Published:
        return publishers[form].publish(forms[form](), 0)

    size = [publish(form).dense_bytes for form in forms][-1]
    times: dict[str, list[float]] = {form: [] for form in forms}
    peaks = dict.fromkeys(forms, 0)
    for number in range(ROUNDS):
        for parameter in model.parameters():
            parameter.data.view(torch.int16).view(-1)[number::100] += 1
        for form in sorted(forms, reverse=number % 2 == 1):
            (_, seconds), peak = with_peak(
                functools.partial(timed, functools.partial(publish, form))
            )
            times[form].append(seconds)
            peaks[form] = max(peaks[form], peak)
    return {
        "model": name,
        "MB": size / 1e6,
        "state dict, ms": 1000 * min(times["state"]),
        "module / state dict": min(times["module"]) / min(times["state"]),
        "state dict, peak MB": peaks["state"] / 1e6,
        "module, peak MB": peaks["module"] / 1e6,
    }


if __name__ == "__main__":
    print(machine())
    print_table("Publishing a module", [measure(*each) for each in CONFIGS.items()])
