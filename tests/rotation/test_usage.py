"""What users hand to the transform, and what it must refuse."""

import copy
import weakref

import pytest
import torch
import transformers
from timm.layers import StdConv2d
from torch import nn
from torch.testing import assert_close

from tests.builders import tiny_timm
from tests.rotation.cases import IMAGES, train
from warpedit import WarpeditError, fold_model, protect, rotate_model, rotation_summary
from warpedit.rotation.coordinates import rotated_layers

VECTORS = [torch.randn(8, 6, generator=torch.Generator().manual_seed(0))]


def names(model):
    return [layer.name for layer in rotation_summary(model).layers]


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.standardised = StdConv2d(6, 6, 1)
        self.tied, self.twin, self.unused, self.fine, self.head = (nn.Linear(6, 6) for _ in range(5))
        self.twin.weight = self.tied.weight
        self.normalised = nn.utils.parametrizations.weight_norm(nn.Linear(6, 6))
        self.quantised = Int8Linear(6, 6)

    def forward(self, x):
        x = self.standardised(x[..., None, None]).flatten(1)
        return self.head(self.fine(self.quantised(self.normalised(self.twin(self.tied(x))))))


class Int8Linear(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.weight = nn.Parameter((self.weight * 100).to(torch.int8), requires_grad=False)

    def forward(self, x):
        return x @ self.weight.float().T / 100


REFUSED = {
    "standardised": "standardised",
    "tied": "tied to twin.weight",
    "unused": "never reached",
    "normalised": "normalised",
    "quantised": "quantised",
}


@pytest.mark.parametrize(("name", "reason"), REFUSED.items())
def test_a_layer_that_cannot_be_rotated_is_refused_by_name_and_nothing_changes(name, reason):
    model = Awkward()
    keys, flags = list(model.state_dict()), [weight.requires_grad for weight in model.parameters()]
    with pytest.raises(WarpeditError, match=f"{name}: .*{reason}"):
        rotate_model(model, ["fine", name], VECTORS)
    assert list(model.state_dict()) == keys
    assert [weight.requires_grad for weight in model.parameters()] == flags
    assert all(module.training for module in model.modules())


def test_auto_skips_and_lists_them():
    summary = rotation_summary(rotate_model(Awkward(), "auto", VECTORS))
    assert [layer.name for layer in summary.layers] == ["fine"]
    assert set(summary.skipped) == {*REFUSED, "twin"}
    assert "skipped tied: its weight is tied" in str(summary)


def test_auto_takes_a_resnets_last_stage():
    chosen = names(rotate_model(tiny_timm("resnet18"), "auto", IMAGES, rank=4))
    assert len(chosen) == 5
    assert all(name.startswith("layer4.") for name in chosen)


def test_globs_and_near_names():
    assert names(rotate_model(tiny_timm(), ["layer[34].*.conv2"], IMAGES)) == ["layer3.0.conv2", "layer4.0.conv2"]
    with pytest.raises(WarpeditError, match=r"'layr4'.*Did you mean 'layer4'"):
        rotate_model(tiny_timm(), ["layr4"], IMAGES)
    with pytest.raises(WarpeditError, match="BatchNorm2d"):
        rotate_model(tiny_timm(), ["bn1"], IMAGES)


@pytest.mark.parametrize(
    ("loader", "options", "message"),
    [
        ([], {}, "empty"),
        (["text"], {}, "must yield tensors"),
        ([torch.full((2, 6), torch.nan)], {}, "NaN"),
        (VECTORS, {"rank": 0}, "rank is 0"),
        (VECTORS, {"output_basis": "svd"}, "output_basis"),
    ],
)
def test_bad_arguments(loader, options, message):
    model = nn.Sequential(nn.Linear(6, 3))
    with pytest.raises(WarpeditError, match=message):
        rotate_model(model, "0", loader, **options)
    assert list(model.state_dict()) == ["0.weight", "0.bias"]


def test_calls_out_of_order():
    model = nn.Sequential(nn.Linear(6, 3))
    for call in (fold_model, lambda model: protect(model, VECTORS)):
        with pytest.raises(WarpeditError, match="rotate_model"):
            call(model)
    rotate_model(model, "0", VECTORS)
    with pytest.raises(WarpeditError, match="already rotated"):
        rotate_model(model, "0", VECTORS)
    with pytest.raises(WarpeditError, match="from 0 to 1"):
        protect(model, VECTORS, 10)


def test_a_basis_past_the_memory_limit_is_refused():
    with pytest.raises(WarpeditError, match=r"limit is 4 GiB.*lower rank"):
        rotate_model(nn.Sequential(nn.Linear(40_000, 2)), "0", [torch.zeros(1, 40_000)], rank="full")


def test_batchnorm_never_moves_even_in_train_mode():
    model = tiny_timm().train()
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    rotate_model(model, "layer4", IMAGES)
    protect(model, IMAGES)
    train(model.train(), IMAGES, torch.optim.AdamW(model.parameters()))
    assert_close(dict(fold_model(model).named_buffers()), buffers, rtol=0, atol=0)
    model(IMAGES[0][0])
    assert not torch.equal(model.bn1.running_mean, buffers["bn1.running_mean"])  # an ordinary model again


def test_ties_freeze_the_fraction_and_no_more():
    model = rotate_model(nn.Sequential(nn.Linear(6, 10)), "0", VECTORS)
    assert protect(model, VECTORS, 0.5, loss_fn=lambda outputs, _: outputs[:, 0].sum()).frozen_share == 0.5


def test_a_fraction_past_the_compact_basis_is_capped_with_a_warning(caplog):
    model = rotate_model(nn.Sequential(nn.Linear(6, 10)), "0", VECTORS, rank=3)
    assert protect(model, VECTORS, 0.9).frozen_share == 0.5
    assert "higher rank" in caplog.text


def test_the_summary_also_counts_against_what_can_be_frozen():
    summary = protect(rotate_model(nn.Sequential(nn.Linear(6, 10)), "0", VECTORS, rank=3), VECTORS, 0.4)
    for part in (summary, summary.layers[0]):
        assert (part.frozen_share, part.frozen_of_freezable) == (24 / 60, 24 / 30)
    assert str(summary).split()[-2:] == ["40.0%", "80.0%"]


def test_batches_are_not_kept():
    alive = []

    def stream():
        for _ in range(20):
            assert sum(reference() is not None for reference in alive) <= 3
            alive.append(weakref.ref(batch := torch.randn(8, 6)))
            yield batch

    model = rotate_model(nn.Sequential(nn.Linear(6, 3)), "0", stream(), output_basis="gradient")
    protect(model, stream())
    assert len(alive) == 40


def test_padding_tokens_stay_out_of_the_statistics():
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=30, bos_token_id=0, eos_token_id=0)
    model, tokens = transformers.GPT2LMHeadModel(config).double(), torch.randint(1, 30, (6, 5))
    padded = {"input_ids": nn.functional.pad(tokens, (0, 7))}
    padded["attention_mask"] = (padded["input_ids"] > 0).long()
    spaces = []
    for batch in ({"input_ids": tokens}, padded):
        rotated = rotate_model(copy.deepcopy(model), "*.c_fc", [batch], rank=3)
        protect(rotated, [batch])
        spaces.append(rotated_layers(rotated)[0][1].space)
    assert_close(spaces[0].U.abs(), spaces[1].U.abs())
    assert torch.equal(spaces[0].mask, spaces[1].mask)


@pytest.mark.parametrize(
    "dress",
    [
        lambda model: model.bfloat16(),
        lambda model: model.to(memory_format=torch.channels_last),
        lambda model: torch.compile(model, backend="eager"),
    ],
    ids=["bf16", "channels-last", "compiled"],
)
def test_dressed_models_fold_into_the_stock_architecture(dress):
    model = rotate_model(dress(tiny_timm()), "layer4", IMAGES)
    protect(model, IMAGES)
    assert {weight.dtype for weight in model.parameters() if weight.requires_grad} == {torch.float32}
    inputs = IMAGES[0][0].to(model.fc.weight.dtype)
    train(model, [(inputs, IMAGES[0][1])], torch.optim.SGD(model.parameters(), 0.1))
    tuned, stock = model(inputs), tiny_timm().to(inputs.dtype)
    stock.load_state_dict(getattr(fold_model(model), "_orig_mod", model).state_dict())
    assert_close(stock(inputs), tuned, atol=1e-4, rtol=1e-4)
