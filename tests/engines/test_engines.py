"""Real servers, whose logprobs must be those of a fresh start. `make test-engines` runs all."""

import os
import sys

import pytest
import transformers

from support.programs import ROOT, isolated

QUICK = ["everything vllm", "everything sglang"]
LONG = [
    "one_rank vllm llama",
    "one_rank vllm moe",
    "one_rank vllm dense --enable-lora",
    "one_rank sglang moe",
    "two_ranks vllm dense",
    "two_ranks vllm moe PLUGIN",
    "two_ranks vllm dense PLUGIN --data-parallel-size 2",
    "two_ranks vllm dense EXTENSION --data-parallel-size 2",
    "two_ranks sglang dense",
    "two_ranks sglang moe",
    "hybrid mamba2",
    "hybrid qwen3.5",
    "rearranged dense",
    "rearranged moe",
    "frozen_experts",
    "same_version",
    "from_nothing mla",
    "quantized fp8 dense in_place",
    "quantized fp8_ue8m0 moe in_place --tensor-parallel-size 2",
    "quantized fp8_compressed dense in_place",
    "quantized fp8 dense packed",
    "quantized int4 dense reloaded",
    "quantized int4_asymmetric tied reloaded",
    "packed_by_sglang",
    "quantized_trl",
    "restart",
    "no_adapter",
]


@pytest.mark.parametrize("scenario", QUICK + LONG if os.environ.get("WEIGHTPULSE_LONG") else QUICK)
def test_a_real_server(scenario, tmp_path):
    # The namespace reaches no hub.
    transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    # TRL needs vLLM beside it.
    has_trl = scenario in ("everything vllm", "quantized_trl")
    python = ROOT / "build/vllm/bin/python" if has_trl else sys.executable
    command = [python, "-m", "engines.scenarios", tmp_path, *scenario.split()]
    assert "passed" in isolated(*command, timeout=1200)
