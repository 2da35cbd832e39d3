"""Runs the demo offline with `--device cuda`: on a GPU if there is one, and else on the stand-in.

Usage: demo.py SIZE [the demo's options]. The model is a Qwen3 with random weights that reads bytes.
"""

import atexit
import contextlib
import sys
import tempfile
from pathlib import Path
from unittest import mock

import tokenizers
import torch
import transformers

from support.devices import HAS_GPU, device_of

sys.path.insert(0, str(Path(__file__).parents[2] / "examples/grpo"))
import train

SIZES = {"tiny": (2, 64, 2, 1, 128), "0.6B": (28, 1024, 16, 8, 3072)}


def save_model(size, folder):
    alphabet = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<end>"]
    reader = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    reader.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    reader.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=reader, eos_token="<end>")
    tokenizer.save_pretrained(folder)
    layers, width, heads, shared_heads, inner = SIZES[size]
    config = transformers.Qwen3Config(
        vocab_size=len(alphabet),
        num_hidden_layers=layers,
        hidden_size=width,
        num_attention_heads=heads,
        num_key_value_heads=shared_heads,
        intermediate_size=inner,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


# The workers' processes import this file too.
if not HAS_GPU:
    pretending = contextlib.ExitStack()
    atexit.register(pretending.close)
    device = pretending.enter_context(device_of("stand-in"))
    pretending.enter_context(mock.patch.object(torch.nn.Module, "to", lambda m, _: device.adopt(m)))
    pretending.enter_context(mock.patch.object(train, "has_gpu", return_value=True))

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as model:
        save_model(sys.argv[1], model)
        sys.argv[1:2] = [f"--model={model}", "--device=cuda"]
        train.main()
