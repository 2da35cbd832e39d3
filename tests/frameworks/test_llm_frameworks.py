"""transformers, and TRL with no server. tests/engines has the rest."""

import json
import re
import sys

import pytest
import torch
import transformers

import weightpulse as wp
from support.mock_server import mock_server
from support.programs import ROOT, cli, isolated
from support.weights import bits


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def test_the_sglang_recipe_checks_the_reply(tmp_path):
    recipe = re.search(r"--post-body '(.*)'", (ROOT / "docs/engines.md").read_text())[1]
    wp.Publisher(tmp_path / "run").publish({"w": torch.ones(3)}, 7)
    posts = []

    def sglang(request):
        posts.append(json.loads(request.body))
        request.reply(200, json.dumps({"success": len(posts) > 1, "message": "busy"}).encode())

    with mock_server(sglang) as url:
        command = [
            "sync",
            tmp_path / "run",
            tmp_path / "model",
            "--post",
            url,
            "--post-body",
            recipe,
        ]
        assert "busy" in cli(*command, code=8).stderr
        cli(*command)
    assert posts == 2 * [{"model_path": str(tmp_path / "model"), "weight_version": "1"}]


def test_the_callback_publishes_from_trl(small_model, tmp_path):
    isolated(
        sys.executable,
        ROOT / "examples/trl_grpo.py",
        tmp_path,
        f"--model={small_model}",
        "--steps=2",
    )
    assert len({version.digest for version in wp.verify(tmp_path).versions}) == 3


def test_the_callback_gives_a_folder_that_loads_also_after_a_resume(small_model, tmp_path):
    def train(**options):
        model = transformers.AutoModelForCausalLM.from_pretrained(small_model)
        arguments = transformers.TrainingArguments(
            tmp_path / "out", max_steps=5, save_steps=3, use_cpu=True, learning_rate=1e-3
        )
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(1000, (64, 8))]
        callback = wp.transformers.PublishCallback(tmp_path / "run", every=2, dtype="bfloat16")
        tokenizer = transformers.AutoTokenizer.from_pretrained(small_model)
        transformers.Trainer(
            model, arguments, train_dataset=rows, processing_class=tokenizer, callbacks=[callback]
        ).train(**options)
        return model

    train()
    model = train(resume_from_checkpoint=str(tmp_path / "out/checkpoint-3"))
    assert [version.step for version in wp.inspect(tmp_path / "run").versions] == [
        0,
        2,
        4,
        5,
        3,
        4,
        5,
    ]
    wp.sync(tmp_path / "run", tmp_path / "synced")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "synced")
    assert bits(loaded.state_dict()) == bits(model.bfloat16().state_dict())
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "synced").encode("4 + 4")


def test_the_callbacks_figures_reach_a_reporter_that_comes_before_it(small_model, tmp_path):
    heard = []

    class Reporter(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            heard.append(dict(logs))

    callback = wp.transformers.PublishCallback(tmp_path / "stream", dtype="bfloat16")
    trainer = transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(small_model),
        transformers.TrainingArguments(tmp_path, max_steps=2, logging_steps=1, use_cpu=True),
        train_dataset=[{"input_ids": row, "labels": row} for row in torch.randint(1000, (16, 8))],
        callbacks=[Reporter(), callback],
    )
    trainer.train()
    done = callback.published
    for logs in (heard[1], trainer.state.log_history[1]):
        assert logs["weightpulse/bytes"] == done.bytes
        assert logs["weightpulse/sparsity"] == 1 - done.changed / done.elements
        assert logs["weightpulse/stall_seconds"] > done.encode_seconds
