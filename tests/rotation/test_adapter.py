"""`protect_adapter` in one's own loop."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.testing import assert_close

from tests.builders import tiny_timm
from tests.rotation.cases import CASES, IMAGES, TEXTS, language_model, protected, with_lora
from warpedit import WarpeditError, forgetting_report, protect_adapter, sample_inputs
from warpedit.rotation import calibration
from warpedit.rotation.batches import as_batch
from warpedit.rotation.lora import trainable_factors

OLD, NEW = TEXTS[:1], TEXTS[1]


def adapter_of(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters() if "lora_" in name}


def fit(model, guard, batch=NEW, steps=5, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(**batch).loss
        (loss if guard is None else loss + guard.loss()).backward()
        optimizer.step()
    return loss.item()


def dense_scale(moment, directions):
    """((M + m) / 2m)^(-1/2), by an independent route."""
    values, vectors = torch.linalg.eigh(moment)
    remainder = values[:-directions].mean()
    values[:-directions] = remainder
    return vectors @ ((values + remainder) / (2 * remainder)).pow(-0.5).diag() @ vectors.T


@pytest.mark.parametrize("make", [torch.optim.Adam, lambda weights, rate: torch.optim.SGD(weights, rate, 0.9)])
def test_scaled_steps_train_the_factors_of_the_formula(make):
    base = nn.Sequential(nn.Linear(8, 6)).double()
    old = torch.randn(50, 8).double() * torch.logspace(0, -1, 8)
    new = torch.randn(9, 8).double()
    labels = torch.randint(6, (9,))
    model = with_lora(copy.deepcopy(base), ["0"])
    (layer,) = trainable_factors(model)
    A = layer.A.weight.detach().clone().requires_grad_()
    B = layer.B.weight.detach().clone().requires_grad_()

    probabilities = base(old).softmax(1).detach()
    chances = torch.rand(50, 1, generator=torch.Generator().manual_seed(0))
    gradients = probabilities - F.one_hot((probabilities.cumsum(1) < chances).sum(1), 6)
    P_C = dense_scale(old.T @ (old * gradients.norm(dim=1, keepdim=True)), 3)
    P_G = dense_scale(gradients.T @ gradients, 3)

    protect_adapter(model, [old], directions=3)
    ours = make(model.parameters(), 0.05)
    theirs = make([A, B], 0.05)
    for _ in range(6):
        F.cross_entropy(model(new), labels).backward()
        F.cross_entropy(base(new) + 2 * new @ (P_G @ B @ A @ P_C).T, labels).backward()
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
    assert_close(layer.A.weight, A @ P_C)
    assert_close(layer.B.weight, P_G @ B)
    assert B.abs().max() > 0.01


@pytest.mark.parametrize("name", ["linear", "conv", "strided", "dilated", "reflect", "same", "conv1d"])
def test_each_kind_of_layer_learns_and_keeps_more_than_plain_lora(name):
    case = CASES[name]
    old = [(inputs.abs() + 2, labels) for inputs, labels in case.batches(0, 4)]
    new, labels = case.batches(1)[0]
    drift = {}
    for is_protected in (False, True):
        model = with_lora(case.model(), ["0"])
        before = model(new).detach()
        guard = protect_adapter(model, old, strength=3) if is_protected else None
        assert torch.equal(model(new), before)
        optimizer = torch.optim.Adam(model.parameters(), 0.02)
        for _ in range(200):
            loss = F.cross_entropy(model(new), labels)
            if loss < 0.8 * F.cross_entropy(before, labels):
                break
            optimizer.zero_grad()
            (loss + guard.loss() if guard else loss).backward()
            optimizer.step()
        else:
            pytest.fail("It did not learn.")
        drift[is_protected] = forgetting_report(model, old)["kl"]
    assert drift[True] < drift[False] / 2


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_stock_peft_loads_the_trained_adapter_and_merges_it(kind, tmp_path):
    model = with_lora(language_model(kind))
    keys = list(model.state_dict())
    fit(model, protect_adapter(model, OLD))
    model.save_pretrained(tmp_path)
    assert list(model.state_dict()) == keys
    trained = model(**NEW).logits
    assert torch.equal(peft.PeftModel.from_pretrained(language_model(kind), tmp_path)(**NEW).logits, trained)
    assert_close(model.merge_and_unload()(**NEW).logits, trained)
    assert not torch.allclose(language_model(kind)(**NEW).logits, trained, atol=0.01)


def test_the_loss_is_the_divergence_on_the_tokens_that_count():
    model = with_lora(language_model("gpt2")).train()
    ids = OLD[0]["input_ids"]
    labels = ids.clone()
    labels[:, :3] = -100
    mask = torch.ones_like(ids)
    mask[0, 6:] = 0
    guard = protect_adapter(model, [{"input_ids": ids, "attention_mask": mask, "labels": labels}], strength=2)
    assert guard.loss().item() == pytest.approx(0, abs=1e-6)  # dropout is off for it
    assert all(module.training for module in model.modules())
    assert all(weight.grad is None for weight in model.parameters())
    fit(model, None)
    counted = ((labels != -100) & mask.bool())[:, 1:]
    before = language_model("gpt2")(ids).logits[:, :-1][counted].log_softmax(1)
    after = model.eval()(ids).logits[:, :-1][counted].log_softmax(1)
    assert_close(guard.loss(), 2 * F.kl_div(after, before, log_target=True, reduction="batchmean"))


def test_a_second_task_is_held_to_the_first_and_one_adapter_has_both(tmp_path):
    def loss_on_first_task(is_protected):
        model = peft.PeftModel.from_pretrained(language_model("llama"), tmp_path, is_trainable=True)
        guard = protect_adapter(model, OLD, strength=10) if is_protected else None
        assert model(**OLD[0]).loss.item() == pytest.approx(learnt)
        assert fit(model, guard, steps=40) < untrained - 0.1
        return model(**OLD[0]).loss.item()

    first = with_lora(language_model("llama"))
    untrained = first(**NEW).loss.item()
    fit(first, None, OLD[0], 40)
    first.save_pretrained(tmp_path)
    learnt = first(**OLD[0]).loss.item()
    assert loss_on_first_task(True) - learnt < (loss_on_first_task(False) - learnt) / 4


def test_batch_norm_is_frozen_until_the_guard_is_removed():
    model = with_lora(tiny_timm(), r"layer.*conv\d")
    guard = protect_adapter(model, IMAGES)
    before = copy.deepcopy(dict(model.named_buffers()))
    model.train()(IMAGES[0][0])
    assert_close(dict(model.named_buffers()), before, rtol=0, atol=0)
    guard.remove()
    model.train()(IMAGES[0][0])
    assert any(not torch.equal(buffer, before[name]) for name, buffer in model.named_buffers())


def test_closures_and_nested_optimizers_take_the_same_steps():
    class Outer(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    def trained(kind, use_closure=False):
        model = with_lora(language_model("llama"))
        protect_adapter(model, OLD)
        optimizer = kind(model.parameters(), 0.5)
        for _ in range(3):
            optimizer.zero_grad()
            if use_closure:
                optimizer.step(lambda: model(**NEW).loss.backward())
            else:
                model(**NEW).loss.backward()
                optimizer.step()
        return adapter_of(model)

    expected = trained(torch.optim.SGD)
    assert_close(trained(torch.optim.SGD, use_closure=True), expected)
    assert_close(trained(Outer), expected)
    with pytest.raises(WarpeditError, match="LBFGS"):
        trained(torch.optim.LBFGS, use_closure=True)


def test_several_passes_give_the_scales_of_one(monkeypatch):
    def scales():
        model = with_lora(language_model("llama").double())
        found = calibration.calibrate(model, trainable_factors(model), [as_batch(batch) for batch in TEXTS], 8)
        return [(scale.basis.abs(), scale.shrinkage) for pair in found.scales for scale in pair]

    expected = scales()
    monkeypatch.setattr(calibration, "PASS_BYTES", 50_000)
    assert_close(scales(), expected)


def test_set_up_memory_is_linear_in_width():
    def needed(width):
        with torch.device("meta"):
            (layer,) = trainable_factors(with_lora(nn.Sequential(nn.Linear(width, width)), ["0"]))
        return calibration.moment_bytes(layer, 256)

    assert needed(16384) == 4 * needed(4096) == 2 * 16384 * 512 * 4


def test_a_four_bit_base(tmp_path):
    pytest.importorskip("bitsandbytes")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=30, **sizes)).save_pretrained(tmp_path / "base")

    def quantised():
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        load = transformers.AutoModelForCausalLM.from_pretrained
        return load(tmp_path / "base", quantization_config=config, device_map="cpu")

    model = with_lora(quantised())
    assert any(weight.dtype == torch.uint8 for weight in model.parameters())
    guard = protect_adapter(model, sample_inputs(model, 4, 8))
    model(**NEW).loss.backward()  # eval mode must not have repacked the weights for inference
    assert all(layer.B.weight.grad.any() for layer in trainable_factors(model))
    assert fit(model, guard, steps=1) > fit(model, guard) + 0.02
    model.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(quantised(), tmp_path / "adapter").train()
    assert_close(loaded(**NEW).logits, model(**NEW).logits)


def test_one_score_and_scores_chosen_by_a_function_are_held():
    model = with_lora(nn.Sequential(nn.Linear(4, 3)), ["0"])
    old = [torch.randn(20, 4)]
    guard = protect_adapter(model, old, logits_fn=lambda outputs: outputs[:, 0])
    weight = trainable_factors(model)[0].B.weight.data
    weight[1:] = 1
    assert guard.loss().item() == pytest.approx(0, abs=1e-6)
    weight[0] = 1
    assert guard.loss() > 0.01


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda base: base, "no LoRA layers"),
        (lambda base: with_lora(base, use_dora=True), "variant Dora"),
        (lambda base: with_lora(base, ["embed_tokens"]), "adapts a Embedding"),
        (lambda base: with_lora(base, inference_mode=True), "is_trainable=True"),
        (lambda base: peft.get_peft_model(base, peft.IA3Config()), "IA3, and only LoRA"),
        (lambda base: protected(base, OLD), "fold_model"),
    ],
)
def test_what_cannot_be_protected_is_refused(build, message):
    with pytest.raises(WarpeditError, match=message):
        protect_adapter(build(language_model("llama")), OLD)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"old": []}, "`old` is empty"),
        ({"old": OLD[0]}, "one dict"),
        ({"old": ["some text"]}, "gave a str"),
        ({"old": [OLD[0] | {"labels": torch.full((6, 8), -100)}]}, "no token that counts"),
        ({"strength": float("nan")}, "`strength` is nan"),
        ({"directions": 0.5}, "`directions` is 0.5"),
        ({"logits_fn": lambda outputs: outputs}, "no logits"),
    ],
)
def test_bad_arguments_leave_the_model_as_it_was(options, message):
    model = with_lora(language_model("llama"))
    before = adapter_of(model)
    with pytest.raises(WarpeditError, match=message):
        protect_adapter(model, **({"old": OLD} | options))
    assert_close(adapter_of(model), before, rtol=0, atol=0)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_answers_are_kept_for_batches_that_the_moments_leave_out(monkeypatch):
    def losses():
        model = with_lora(language_model("llama"))
        guard = protect_adapter(model, TEXTS, directions=0)
        fit(model, None, steps=1)
        return [guard.loss() for _ in TEXTS]

    expected = losses()
    monkeypatch.setattr(calibration, "_MOST_BATCHES", 1)
    assert_close(losses(), expected, rtol=1e-4, atol=0)


def test_a_module_that_is_trained_whole_is_held_by_the_loss():
    def drift(strength):
        model = with_lora(language_model("llama"), ["q_proj"], modules_to_save=["lm_head"])
        fit(model, protect_adapter(model, OLD, strength=strength), steps=15)
        assert not torch.equal(model.lm_head.modules_to_save["default"].weight, model.lm_head.original_module.weight)
        return forgetting_report(model, OLD)["kl"]

    assert drift(10) < drift(0) / 5


def test_the_report_gives_the_divergence_and_the_most_changed_input():
    base = tiny_timm().eval()
    model = with_lora(copy.deepcopy(base), ["fc"], init_lora_weights=False)
    photos = torch.cat([inputs for inputs, _ in IMAGES])
    before = base(photos).log_softmax(1)
    after = model.eval()(photos).log_softmax(1)
    divergences = F.kl_div(after, before, log_target=True, reduction="none").sum(1)
    report = forgetting_report(model, IMAGES)
    most = int(divergences.argmax())
    assert report["kl"] == pytest.approx(divergences.mean().item(), rel=1e-2)
    assert report["changed"] == pytest.approx((before.argmax(1) != after.argmax(1)).float().mean().item())
    assert [report["worst"][0][key] for key in ("input", "before", "after")] == [
        most,
        before[most].argmax(),
        after[most].argmax(),
    ]
