"""The transform inside other people's training code."""

import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.builders import tiny_timm
from tests.rotation.cases import CASES, IMAGES, TEXTS, language_model, masks, protected, train, tuned
from warpedit import WarpeditError, fold_model, protect, rotate_model, rotation_summary

TOKENS = TEXTS[0]["input_ids"]
every_language_model = pytest.mark.parametrize("kind", ["gpt2", "llama"])


def trainer(model, folder, **settings):
    defaults = {"max_steps": 4, "learning_rate": 0.01, "weight_decay": 0.1, "per_device_train_batch_size": 4}
    quiet = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no"}
    texts = torch.randint(1, 30, (16, 8), generator=torch.Generator().manual_seed(5))
    rows = [{"input_ids": ids, "labels": ids} for ids in texts]
    arguments = transformers.TrainingArguments(folder, **(defaults | quiet | settings))
    return transformers.Trainer(model, arguments, train_dataset=rows)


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


@pytest.mark.parametrize("safe", [False, True])
def test_a_lora_merge_is_refused_until_the_model_is_folded(safe):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model = peft.get_peft_model(trained_by_hand("llama"), config)
    expected = model(TOKENS).logits
    with pytest.raises(WarpeditError, match=r"LoRA.*fold_model"):
        model.merge_and_unload(safe_merge=safe)
    assert_close(fold_model(model).merge_and_unload(safe_merge=safe)(TOKENS).logits, expected)


def trained_by_hand(kind):
    model = protected(language_model(kind), TEXTS)
    model(**TEXTS[0]).loss.backward()
    torch.optim.AdamW(model.parameters(), 0.01).step()
    return model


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
