"""A PEFT run arrives merged or as its adapter, and loads either way."""

import copy
import shutil

import peft
import pytest
import torch
import transformers

import weightpulse as wp
from support.models import build, held, load, logits, nudge, stored
from support.programs import cli
from support.weights import bits

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

LORA = {"r": 4, "target_modules": ["q_proj", "v_proj"]}
CASES = {
    "lora": ("dense", lambda: peft.LoraConfig(**LORA, task_type="CAUSAL_LM")),
    "dora": ("tied", lambda: peft.LoraConfig(**LORA, use_dora=True)),
    "ia3": ("dense", peft.IA3Config),
    "saved head": ("tied", lambda: peft.LoraConfig(**LORA, modules_to_save=["lm_head"])),
    "embeddings": ("tied", lambda: peft.LoraConfig(r=4, target_modules=["embed_tokens"])),
    "tokens": ("dense", lambda: peft.LoraConfig(**LORA, trainable_token_indices=[3, 5])),
    "experts": (
        "moe",
        lambda: peft.LoraConfig(
            **LORA, target_parameters=["experts.gate_up_proj", "experts.down_proj"]
        ),
    ),
}
every_case = pytest.mark.parametrize("case", CASES)


def adapted(case, tmp_path):
    family, config = CASES[case]
    if not (tmp_path / "base").exists():
        build(family, torch.float32).save_pretrained(tmp_path / "base")
    return peft.get_peft_model(load(family, tmp_path / "base"), config())


@every_case
def test_merged(case, tmp_path):
    family, trainer, stream = CASES[case][0], adapted(case, tmp_path), tmp_path / "stream"
    with wp.Publisher(stream) as publisher:
        for step in range(3):
            before = held(nudge(trainer))
            publisher.publish(trainer, step)
            assert held(trainer) == before
    wp.sync(stream, tmp_path / "folder")
    loaded = load(family, tmp_path / "folder")
    torch.testing.assert_close(logits(loaded), logits(trainer), atol=1e-4, rtol=1e-4)
    if case != "embeddings":  # There PEFT's own merge changes the tied head too.
        assert held(loaded) == held(copy.deepcopy(trainer).merge_and_unload())
    worker = nudge(copy.deepcopy(loaded))
    wp.Subscriber(stream, worker).sync()
    assert held(worker) == held(loaded)
    with pytest.raises(wp.SchemaMismatch, match='peft="adapter"'):
        wp.Subscriber(stream, trainer)


@every_case
def test_the_adapter_alone(case, tmp_path):
    trainer, stream = adapted(case, tmp_path), tmp_path / "stream"
    workers = [adapted(case, tmp_path) for _ in range(2)]
    with wp.Publisher(stream, peft="adapter") as publisher:
        for step in range(2):
            publisher.publish(nudge(trainer), step)
    wp.sync(stream, tmp_path / "folder")
    trainer.save_pretrained(tmp_path / "saved")
    assert stored(tmp_path / "folder") == stored(tmp_path / "saved")
    base = load(CASES[case][0], tmp_path / "base")
    workers.append(peft.PeftModel.from_pretrained(base, tmp_path / "folder"))
    wp.Subscriber(stream, workers[0]).sync()
    wp.Subscriber(stream, workers[1].state_dict()).sync()
    for worker in workers:
        assert bits({"out": logits(worker)}) == bits({"out": logits(trainer)})


def test_an_adapter_that_transformers_added(tmp_path):
    adapted("lora", tmp_path)
    trainer = load("dense", tmp_path / "base")
    trainer.add_adapter(peft.LoraConfig(**LORA))
    nudge(trainer)
    for form in ("merged", "adapter"):
        wp.Publisher(tmp_path / form, peft=form).publish(trainer, 0)
        wp.sync(tmp_path / form, tmp_path / f"{form}-folder")
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / f"{form}-folder")
        torch.testing.assert_close(logits(loaded), logits(trainer), atol=1e-4, rtol=1e-4)


def test_an_adapter_that_is_published_by_hand_gets_its_file_name(tmp_path):
    trainer, stream = adapted("lora", tmp_path), tmp_path / "stream"
    trainer.save_pretrained(tmp_path / "first")
    state = peft.get_peft_model_state_dict(nudge(trainer))
    wp.Publisher(stream, files=tmp_path / "first").publish(state, 0)
    wp.sync(stream, folder := shutil.copytree(tmp_path / "first", tmp_path / "folder"))
    assert [path.name for path in folder.glob("*.safetensors")] == ["adapter_model.safetensors"]
    assert stored(folder) == bits(state)


@pytest.mark.parametrize("form", ["merged", "adapter", None])
def test_the_callback(form, tmp_path):
    trainer, stream, folder = adapted("lora", tmp_path), tmp_path / "stream", tmp_path / "folder"
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=2, use_cpu=True, learning_rate=0.01, save_strategy="no", report_to=[]
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(50, (16, 8))]
    callback = wp.transformers.PublishCallback(stream, **({"peft": form} if form else {}))
    transformers.Trainer(trainer, arguments, train_dataset=rows, callbacks=[callback]).train()
    wp.sync(stream, folder)
    assert (folder / "adapter_config.json").exists() == (form == "adapter")
    worker = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(logits(worker), logits(trainer), atol=1e-4, rtol=1e-4)


def test_a_stream_of_a_peft_models_state_dict_goes_on(tmp_path):
    trainer, stream, folder = adapted("lora", tmp_path), tmp_path / "stream", tmp_path / "folder"
    wp.Publisher(stream, files=trainer.name_or_path).publish(nudge(trainer).state_dict(), 0)
    assert 'peft="merged"' in cli("sync", stream, folder, code=2).stderr
    assert not folder.exists()
    assert wp.Publisher(stream).publish(trainer, 1).changed == 0
    wp.Subscriber(stream, worker := adapted("lora", tmp_path)).sync()
    assert torch.equal(logits(worker), logits(trainer))


@pytest.mark.parametrize("start", ["pissa", "pissa_niter_4", "olora"])
def test_an_adapter_that_has_changed_its_base_travels_only_merged(start, tmp_path):
    config = peft.LoraConfig(r=4, init_lora_weights=start, target_modules=["q_proj"])
    trainer = nudge(peft.get_peft_model(build("dense", torch.float32), config))
    with pytest.raises(wp.InvalidArgument, match=f'{start}.*peft="merged"'):
        wp.Publisher(tmp_path / "stream", peft="adapter").publish(trainer, 0)
    wp.Publisher(tmp_path / "stream").publish(trainer, 0)
    wp.sync(tmp_path / "stream", tmp_path / "folder")
    worker = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "folder")
    torch.testing.assert_close(logits(worker), logits(trainer), atol=1e-4, rtol=1e-4)


def test_what_cannot_work_is_refused(tmp_path):
    model, stream = adapted("lora", tmp_path), tmp_path / "stream"
    prompted = peft.get_peft_model(
        build("dense"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    narrow = adapted("lora", tmp_path)
    layer = narrow.get_base_model().model.layers[0].self_attn.q_proj.base_layer
    layer.weight.data = layer.weight.data.to(torch.float8_e4m3fn)
    for weights, form, words in [
        (model, "lora", '"merged" or "adapter"'),
        (model.state_dict(), "merged", "the model itself"),
        (build("dense"), "adapter", "needs a model with a PEFT adapter"),
        (prompted, "merged", "prompt learning"),
        (narrow, "merged", "q_proj. is quantised"),
    ]:
        with pytest.raises(wp.InvalidArgument, match=words):
            wp.Publisher(stream, peft=form).publish(weights, 0)

    wp.Publisher(stream, peft="adapter").publish(model, 0)
    subscriber = wp.Subscriber(stream, model)
    model.merge_adapter()
    with pytest.raises(wp.InvalidArgument, match="unmerge"):
        subscriber.sync()


def test_an_adapted_layer_that_is_replaced_is_found_again(tmp_path):
    trainer, publisher = adapted("lora", tmp_path), wp.Publisher(tmp_path / "stream")
    publisher.publish(trainer, 0)
    attention = trainer.get_base_model().model.layers[0].self_attn
    attention.q_proj = nudge(copy.deepcopy(attention.q_proj))
    assert publisher.publish(trainer, 1).digest == wp.digest(trainer.merge_and_unload())


@pytest.mark.parametrize("family", ["tied", "moe"])
@pytest.mark.parametrize("more", [{}, {"modules_to_save": ["norm"], "use_dora": True}])
def test_an_adapter_is_taken_only_on_its_own_base(family, more, tmp_path):
    def adapted_from(folder, dtype):
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], **more)
        return peft.get_peft_model(load(family, tmp_path / folder, dtype=dtype), config)

    (base := build(family)).save_pretrained(tmp_path / "base")
    base.model.layers[1].self_attn.q_proj.weight.data[0, 0] += 1
    base.save_pretrained(tmp_path / "other")
    trainer = nudge(adapted_from("base", torch.float32))
    wp.Publisher(tmp_path / "run", peft="adapter", dtype="bfloat16").publish(trainer, 0)
    worker = adapted_from("base", torch.bfloat16).bfloat16()
    assert wp.Subscriber(tmp_path / "run", worker).sync().version.step == 0
    with pytest.raises(wp.BaseMismatch, match=wp.digest(tmp_path / "base")[:8]):
        wp.Subscriber(tmp_path / "run", adapted_from("other", torch.bfloat16).bfloat16()).sync()
    trainer.get_input_embeddings().weight.requires_grad_()
    with pytest.raises(wp.InvalidArgument, match=r"embed_tokens.*is trained"):
        wp.Publisher(tmp_path / "refused", peft="adapter").publish(trainer, 0)
