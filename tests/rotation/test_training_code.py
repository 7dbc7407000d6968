"""The transform inside other people's training code."""

import copy
import os
import pickle
import random
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.builders import tiny_timm
from tests.rotation.cases import (
    CASES,
    IMAGES,
    TEXTS,
    language_model,
    masks,
    protected,
    saved_model,
    train,
    tuned,
    with_lora,
)
from warpedit import (
    WarpeditError,
    fold_model,
    load_rotation,
    protect,
    protect_adapter,
    rotate_model,
    rotation_summary,
    save_rotation,
)

TOKENS = TEXTS[0]["input_ids"]
every_language_model = pytest.mark.parametrize("kind", ["gpt2", "llama"])


def trainer(model, folder, **settings):
    defaults = {"max_steps": 4, "learning_rate": 0.01, "weight_decay": 0.1, "per_device_train_batch_size": 4}
    quiet = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no"}
    texts = torch.randint(1, 30, (16, 8), generator=torch.Generator().manual_seed(5))
    rows = [{"input_ids": ids, "labels": ids} for ids in texts]
    arguments = transformers.TrainingArguments(folder, **(defaults | quiet | settings))
    return transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)


def trained(folder, model=None, **settings):
    model = model or protected(language_model("llama"), TEXTS)
    trainer(model, folder, **settings).train()
    return model.eval()


@every_language_model
def test_a_checkpoint_is_the_trained_model_and_resumes_to_the_same_end(kind, tmp_path):
    whole = trained(tmp_path, protected(language_model(kind), TEXTS), save_strategy="steps", save_steps=2)
    reloaded, report = type(language_model(kind)).from_pretrained(tmp_path / "checkpoint-4", output_loading_info=True)
    assert not report["missing_keys"]
    assert_close(reloaded(TOKENS).logits, whole(TOKENS).logits)
    assert not torch.allclose(reloaded(TOKENS).logits, language_model(kind)(TOKENS).logits, atol=1e-3)

    resumed = protected(language_model(kind), TEXTS[:1])  # other bases and masks, which the checkpoint replaces
    trainer(resumed, tmp_path / "again").train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("shards", ["1GB", "20KB"])
def test_save_pretrained_of_a_model_whose_files_use_other_names(shards, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, num_labels=4, **sizes))
    protected(model.eval(), IMAGES)
    train(lambda x: model(x).logits, IMAGES, torch.optim.AdamW(model.parameters(), 0.01))
    model.save_pretrained(tmp_path, max_shard_size=shards)
    reloaded = transformers.AutoModelForImageClassification.from_pretrained(tmp_path)
    assert_close(reloaded(IMAGES[0][0]).logits, model(IMAGES[0][0]).logits)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing")  # its newer name is not in every supported version
@pytest.mark.parametrize(
    "settings",
    [
        {"gradient_checkpointing": True},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2},
    ],
    ids=["checkpointing", "reentrant", "accumulation"],
)
def test_ways_to_save_memory_give_the_same_model(settings, tmp_path):
    sgd = {"optim": "sgd", "learning_rate": 1.0}
    expected, found = (trained(tmp_path, **sgd, **more).state_dict() for more in ({}, settings))
    assert_close(found, expected)
    assert all(change.any() for key, change in found.items() if key.endswith("delta"))


@pytest.mark.parametrize("rank", ["compact", "full"])
def test_autocast_leaves_the_masks_exact(rank):
    model, stock = tiny_timm(), tiny_timm()
    with torch.autocast("cpu", torch.bfloat16):
        protected(model, IMAGES, rank=rank)
    train(torch.autocast("cpu", torch.bfloat16)(model.forward), IMAGES * 2, torch.optim.AdamW(model.parameters(), 0.01))
    space = model.layer4[0].conv2.parametrizations.weight[0].space
    with torch.autocast("cpu", torch.bfloat16):
        change = model.layer4[0].conv2.weight - stock.layer4[0].conv2.weight
    moved = space.coordinates(space.view.matrix(change)).abs()
    assert moved[space.mask].max() < 1e-6 < 1e-3 < moved.max()


def test_a_compiled_model_is_one_graph_and_follows_new_masks():
    case, models = CASES["conv"], []
    for dress in (lambda model: model, lambda model: torch.compile(model, backend="aot_eager", fullgraph=True)):
        model = dress(rotate_model(case.model(), "0", case.batches(), rank=12))
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        for session in range(2):
            protect(model, case.batches(session))
            train(model, case.batches(session + 5), optimizer)
        models.append([*fold_model(model).parameters()])
    assert_close(*models)


class Checkpointed(nn.Sequential):
    reentrant = None

    def forward(self, x):
        run = super().forward
        return run(x) if self.reentrant is None else checkpoint(run, x, use_reentrant=self.reentrant)


def test_checkpointing_by_timm_or_by_hand_gives_the_same_masks():
    expected = masks(protected(tiny_timm(), IMAGES, output_basis="gradient"))
    by_timm, by_hand = tiny_timm(), tiny_timm()
    by_timm.set_grad_checkpointing()
    by_hand.layer4 = Checkpointed(*by_hand.layer4)
    by_hand.layer4.reentrant = False
    for model in (by_timm, by_hand):
        assert_close(masks(protected(model, IMAGES, output_basis="gradient")), expected)
        train(model.train(), IMAGES, torch.optim.SGD(model.parameters(), 0.1))
    assert by_timm.grad_checkpointing
    assert_close(by_timm.state_dict(), by_hand.state_dict())
    by_hand.layer4.reentrant = True
    with pytest.warns(UserWarning), pytest.raises(WarpeditError, match=r"layer4.0.conv1 .*use_reentrant=False"):
        protect(by_hand, IMAGES)


def test_an_adapter_and_a_rotation_refuse_each_other_and_change_nothing(tmp_path):
    rotated = trained(tmp_path)
    expected = copy.deepcopy(rotated.state_dict())
    config = peft.LoraConfig(target_modules=["q_proj"])
    for adapt in (peft.get_peft_model, lambda model, config: peft.inject_adapter_in_model(config, model)):
        with pytest.raises(WarpeditError, match=r"fold_model.*protect_adapter"):
            adapt(rotated, config)
    assert_close(rotated.state_dict(), expected, rtol=0, atol=0)
    assert any(weight.requires_grad for weight in rotated.parameters())
    save_rotation(rotated, tmp_path / "edit")

    logits = rotated(TOKENS).logits
    adapted = peft.get_peft_model(fold_model(rotated), config)
    for model in (adapted, adapted.get_base_model()):
        with pytest.raises(WarpeditError, match="protect_adapter"):
            rotate_model(model, "auto", TEXTS)
        with pytest.raises(WarpeditError, match="protect_adapter"):
            load_rotation(model, tmp_path / "edit")
    assert_close(protected(adapted.merge_and_unload(), TEXTS)(TOKENS).logits, logits)


def vision_model(kind):
    """Its files use other names than its modules do."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
    config = transformers.AutoConfig.for_model(kind, image_size=32, patch_size=16, num_labels=4, **sizes)
    return transformers.AutoModelForImageClassification.from_config(config).eval()


def vision_trainer(kind, folder, **settings):
    model = protected(vision_model(kind), IMAGES)
    model.classifier.requires_grad_(True)
    rows = [{"pixel_values": x, "labels": y} for batch in IMAGES for x, y in zip(*batch, strict=True)]
    found = trainer(model, folder, save_strategy="steps", save_steps=2, eval_steps=2, **settings)
    found.train_dataset = found.eval_dataset = rows
    return found


@pytest.mark.parametrize("kind", ["vit", "dinov2"])
def test_resuming_is_exact_where_keys_are_renamed_on_saving(kind, tmp_path):
    whole = vision_trainer(kind, tmp_path)
    whole.train()
    resumed = vision_trainer(kind, tmp_path / "again")
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_the_best_model_is_loaded_where_keys_are_renamed_on_saving(tmp_path):
    halfway = vision_trainer("vit", tmp_path / "halfway", lr_scheduler_type="constant", max_steps=2)
    halfway.train()
    best = {"eval_strategy": "steps", "load_best_model_at_end": True, "metric_for_best_model": "score"}
    whole = vision_trainer("vit", tmp_path, lr_scheduler_type="constant", **best)
    scores = iter([1.0, 0.0])
    whole.compute_metrics = lambda _: {"score": next(scores)}
    whole.train()
    assert whole.state.best_global_step == 2
    assert_close(whole.model.state_dict(), halfway.model.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_of_other_layers_is_refused(tmp_path):
    other = protected(language_model("llama"), TEXTS, "model.layers.0")
    before = copy.deepcopy(other.state_dict())
    with pytest.raises(WarpeditError, match=r"(?s)same `layers`.*model\.layers\.1"):
        other.load_state_dict(trained(tmp_path).state_dict(), strict=False)
    assert_close(other.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("rank", [4, "full"])
def test_shards_load_exactly_in_any_order_and_a_plain_checkpoint_after_them(rank):
    case = CASES["linear"]
    saved = tuned(case, rank=rank).state_dict()
    plain = case.model().state_dict()
    inputs = case.batches()[0][0]
    model = protected(case.model(), case.batches(3), case.layers, rank=rank)
    for seed in range(30):
        for key in random.Random(seed).sample(list(saved), len(saved)):
            model.load_state_dict({key: saved[key]}, strict=False)
        assert_close(model.state_dict(), saved, rtol=0, atol=0)
        for key in plain:
            model.load_state_dict({key: plain[key]}, strict=False)
        assert_close(model(inputs), case.model()(inputs))


def test_a_trainer_resumes_from_shards(tmp_path):
    whole = trained(tmp_path, save_strategy="steps", save_steps=2)
    checkpoint = tmp_path / "checkpoint-2"
    halfway = protected(language_model("llama"), TEXTS)
    halfway.load_state_dict(safetensors.torch.load_file(checkpoint / "model.safetensors"))
    (checkpoint / "model.safetensors").unlink()
    halfway.save_pretrained(checkpoint, max_shard_size="45KB")
    resumed = protected(language_model("llama"), TEXTS[:1])
    trainer(resumed, tmp_path / "again").train(resume_from_checkpoint=str(checkpoint))
    assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_an_evaluation_in_bf16_leaves_the_change_and_the_bases_exact(tmp_path):
    def rotation(model):
        return {key: tensor.clone() for key, tensor in model.state_dict().items() if ".weight.0." in key}

    model = trained(tmp_path)
    expected = rotation(model)
    evaluator = trainer(model, tmp_path, bf16_full_eval=True)
    evaluator.evaluate()
    assert model.lm_head.weight.dtype == torch.bfloat16
    assert expected
    assert_close(rotation(model), expected, rtol=0, atol=0)


def test_offloaded_blocks_are_refused_by_cause(tmp_path):
    language_model("gpt2").save_pretrained(tmp_path)
    places = {f"transformer.{name}": "cpu" for name in ("wte", "wpe", "h.0", "ln_f")} | {"lm_head": "cpu"}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=places | {"transformer.h.1": "disk"}, offload_folder=tmp_path / "offload"
    )
    with pytest.raises(WarpeditError, match=r"(?s)offloaded.*transformer\.h\.1"):
        rotate_model(model, "auto", TEXTS)
    with pytest.raises(WarpeditError, match=r"(?s)offloaded.*transformer\.h\.1"):
        protect_adapter(with_lora(model), TEXTS)


def test_a_sentence_transformer_takes_its_own_batches(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    model = library.SentenceTransformer(saved_model("llama", tmp_path), device="cpu")
    model.tokenizer.pad_token = model.tokenizer.eos_token
    sentences = ["A kettle boils.", "Rain again", "Where is my card?"]
    before = model.encode(sentences, convert_to_tensor=True)
    old = [model.preprocess(sentences)]
    rotate_model(model, "auto", old)
    summary = protect(model, old, loss_fn=lambda outputs, _: outputs["sentence_embedding"][:, 0].sum())
    assert summary.frozen_share == pytest.approx(0.1, abs=1e-3)
    assert_close(model.encode(sentences, convert_to_tensor=True), before)


@pytest.mark.parametrize("write", [nn.init.zeros_, nn.init.normal_, lambda weight: weight.data.copy_(weight * 2)])
def test_any_write_to_a_rotated_weight_is_refused(write):
    layer = tuned(CASES["linear"])[0]
    with pytest.raises(WarpeditError, match="fold_model"):
        write(layer.weight)
    for own in (layer.weight.clone(), layer.weight.data.clone(), copy.deepcopy(layer.weight)):
        assert type(own) is torch.Tensor


def test_a_rotated_weight_reads_as_any_tensor():
    plain = CASES["linear"].model()
    weight = rotate_model(copy.deepcopy(plain), "0", CASES["linear"].batches())[0].weight
    assert_close(plain[0].weight, weight)
    assert_close(weight, plain[0].weight)
    assert_close(pickle.loads(pickle.dumps(weight)), weight.data)
    assert weight.data.numpy().tolist() == weight.tolist()
    assert not isinstance(weight, nn.Parameter)


def test_per_sample_gradients_and_tracing_see_an_ordinary_model():
    case = CASES["linear"]
    model, (inputs, labels) = tuned(case, rank=4), case.batches()[0]
    name, change = next((name, weight) for name, weight in model.named_parameters() if weight.requires_grad)

    def loss(change, x, y):
        return F.cross_entropy(torch.func.functional_call(model, {name: change}, x[None]), y[None])

    each = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(change, inputs, labels)
    assert_close(each.mean(0), torch.autograd.grad(F.cross_entropy(model(inputs), labels), change)[0])
    assert_close(torch.export.export(model, (inputs,)).module()(inputs), model(inputs))


@pytest.mark.parametrize("layers", ["layer4", "module.layer4", "*.layer4"])
def test_a_data_parallel_wrapper_takes_names_with_or_without_its_prefix(layers):
    wrapped = nn.DataParallel(tiny_timm())
    assert protected(wrapped, IMAGES, layers) is wrapped
    assert_close(masks(wrapped.module.cpu()), masks(protected(tiny_timm(), IMAGES)))
    assert rotation_summary(wrapped).layers[0].name == "layer4.0.conv1"
    assert list(fold_model(wrapped).module.state_dict()) == list(tiny_timm().state_dict())


@pytest.mark.parametrize("dress", [lambda x, y: (x, y, 3), lambda x, y: [x, y.int(), y], lambda x, y: (x, y.byte())])
def test_batches_with_a_task_or_narrow_labels(dress):
    found = protected(tiny_timm(), [dress(*batch) for batch in IMAGES])
    assert_close(masks(found), masks(protected(tiny_timm(), IMAGES)))


def test_token_labels_may_be_int32_and_are_never_taken_from_an_attention_mask():
    narrow = [batch | {"labels": batch["labels"].int()} for batch in TEXTS]
    assert_close(*(masks(protected(language_model("gpt2"), texts)) for texts in (narrow, TEXTS)))
    with pytest.raises(WarpeditError, match="attention mask"):
        rotate_model(language_model("gpt2"), "auto", [(TOKENS, torch.ones_like(TOKENS), TOKENS)])


def test_two_processes_calibrate_on_their_shards_and_end_as_one_would(tmp_path):
    command = [sys.executable, "-m", "tests.rotation.two_processes", str(tmp_path)]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "ACCELERATE_USE_CPU": "1"}
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=os.environ | settings, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]
    alone = safetensors.torch.load_file(tmp_path / "alone")
    for order in ("rotated-then-wrapped", "wrapped-then-rotated"):
        first, second = (safetensors.torch.load_file(tmp_path / f"{order}-{rank}") for rank in range(2))
        assert_close(first, second, rtol=0, atol=0)
        assert_close(first, alone)
