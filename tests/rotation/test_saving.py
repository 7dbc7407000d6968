"""State dicts, and rotations saved apart from their base model."""

import copy
import errno
import json
import os

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.builders import contents, tiny_timm
from tests.rotation.cases import CASES, IMAGES, TEXTS, each_of, language_model, masks, protected, train, tuned
from tests.store.hub_standin import Repo
from warpedit import WarpeditError, fold_model, load_rotation, protect, rotate_model, rotation_summary, save_rotation

LINEAR = CASES["linear"]
KINDS = ["grouped", "transformers-conv1d", "attention", "resnet"]
every_kind = each_of(KINDS)


@pytest.fixture
def edit(tmp_path):
    save_rotation(tuned(LINEAR), tmp_path / "edit")
    return tmp_path / "edit"


@every_kind
@pytest.mark.parametrize("options", [{"rank": "full"}, {"rank": 4, "output_basis": "gradient"}], ids=["full", "V"])
def test_a_loaded_rotation_goes_on_as_the_saved_one_does(case, options, tmp_path):
    model, stock = tuned(case, **options), case.model()
    protect(model, case.batches(2), 0.02)  # holds coordinates that have moved
    save_rotation(model, tmp_path)
    assert load_rotation(stock, tmp_path) is stock
    assert rotation_summary(stock) == rotation_summary(model)
    for one in (model, stock):
        protect(one, case.batches(3), 0.02)
        train(one.train(), case.batches(4), torch.optim.SGD(one.parameters(), 0.05))
    assert_close(stock.state_dict(), model.state_dict(), rtol=0, atol=1e-12)
    assert all(weight.requires_grad for weight in fold_model(stock).parameters())


@every_kind
def test_the_state_dict_is_also_that_of_the_folded_model(case):
    model, stock = copy.deepcopy(tuned(case)), case.model()
    assert not stock.load_state_dict(model.state_dict(), strict=False).missing_keys
    assert_close(stock.state_dict(), fold_model(model).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("rank", [2, "full"])
def test_a_state_dict_without_stock_keys_loads_as_it_did(rank):
    """The first release's keys, and the weight that its formula gives for them."""
    model = rotate_model(nn.Linear(3, 2), "auto", [torch.randn(4, 3)], rank=rank)
    columns = 3 if rank == "full" else rank
    U, mask = torch.linalg.qr(torch.randn(3, columns)).Q, torch.rand(2, columns) < 0.5
    original, delta, kept = torch.randn(2, 3), torch.randn(2, 3), torch.randn(2, columns)
    own = {"0.delta": delta[None], "0.kept": kept[None], "0.space.U": U[None], "0.space.mask": mask[None]}
    state = {f"parametrizations.weight.{key}": value for key, value in (own | {"original": original}).items()}
    model.load_state_dict(state | {"bias": torch.zeros(2)})
    change = torch.where(mask, kept, delta) @ U.T if rank == "full" else delta - (mask * (delta @ U - kept)) @ U.T
    assert_close(model(torch.eye(3)).T, original + change)


def test_a_plain_checkpoint_loads_into_a_rotated_model_and_keeps_its_masks():
    model, other = tuned(LINEAR), LINEAR.model()
    protect(model, LINEAR.batches(2))
    nn.init.normal_(other[0].weight)
    before, inputs = copy.deepcopy(masks(model)), LINEAR.batches()[0][0]
    model.load_state_dict(other.state_dict())
    assert_close(model(inputs), other(inputs))
    assert_close(masks(model), before)


def test_the_files_hold_what_was_trained_and_no_more(tmp_path):
    model, stock = protected(tiny_timm(), IMAGES, "layer1"), tiny_timm()
    model.fc.requires_grad_(True)
    train(model, IMAGES, torch.optim.AdamW(model.parameters(), 0.01))
    save_rotation(model, tmp_path)
    assert sorted(file.suffix for file in tmp_path.iterdir()) == [".json", ".safetensors"]
    assert sum(map(len, contents(tmp_path).values())) < sum(weight.nbytes for weight in stock.parameters()) / 5
    nn.init.normal_(stock.fc.weight)  # a new head starts at random
    assert_close(load_rotation(stock, tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)
    assert stock.fc.weight.requires_grad
    assert not stock.conv1[0].weight.requires_grad
    stock = tiny_timm()
    stock.reset_classifier(5)
    with pytest.raises(WarpeditError, match=r"fc.weight is \(12, \d+\) .* \(5, \d+\) in this model"):
        load_rotation(stock, tmp_path)


def test_a_bf16_checkpoint_is_the_same_base_in_float32(tmp_path):
    model = protected(language_model("llama").bfloat16(), TEXTS)
    save_rotation(model, tmp_path)
    assert_close(masks(load_rotation(language_model("llama").bfloat16().float(), tmp_path)), masks(model))


@pytest.mark.parametrize("key", ["0.weight", "0.bias", "3.weight"])
def test_another_base_model_is_refused_by_key_and_left_alone(edit, key):
    model = LINEAR.model()
    model.get_parameter(key).data.view(-1)[0] += 1e-4
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(WarpeditError, match=rf"(?s)another base model.*\n  {key}: differs$"):
        load_rotation(model, edit)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(weight.requires_grad for weight in model.parameters())


def test_mistaken_calls(edit, loopback_only, tmp_path):
    for call, message in [
        (lambda: load_rotation(tiny_timm(), edit), "0.bias: this model lacks it"),
        (lambda: load_rotation(tuned(LINEAR), edit), "already rotated"),
        (lambda: load_rotation(LINEAR.model(), "./edti"), "No such folder"),
        (lambda: load_rotation(LINEAR.model(), tmp_path), "rotation.json"),
        (lambda: load_rotation(LINEAR.model(), edit, revision="main"), "is a folder"),
        (lambda: load_rotation(edit, LINEAR.model()), "Pass a torch.nn.Module"),
        (lambda: save_rotation(LINEAR.model(), edit), "no rotated layers"),
        (lambda: save_rotation(tuned(LINEAR), edit / "rotation.json"), "Cannot save"),
    ]:
        with pytest.raises(WarpeditError, match=message):
            call()


@pytest.mark.parametrize("name", ["*.json", "*.safetensors"])
def test_a_truncated_file_is_named(edit, name):
    (file,) = edit.glob(name)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(WarpeditError, match=f"{file.name} .*damaged"):
        load_rotation(LINEAR.model(), edit)


@pytest.mark.parametrize(
    "change",
    [{"format": 2}, {"sha256": "../x"}, {"layers": []}, {"layers": ["1"]}, {"layers": ["3"]}, {"layers": ["x"]}],
)
def test_an_altered_manifest_is_refused(edit, change):
    manifest, model = edit / "rotation.json", LINEAR.model()
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(WarpeditError, match="damaged"):
        load_rotation(model, edit)
    assert list(model.state_dict()) == list(LINEAR.model().state_dict())


@pytest.mark.parametrize("room_for", [0, 1])
def test_a_full_disk_leaves_the_earlier_save_and_a_later_one_replaces_it(edit, monkeypatch, room_for):
    newer, room = tuned(LINEAR, rank=3), iter(range(room_for))

    def sync(_):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(WarpeditError, match="No space"):
        patch.setattr(os, "fsync", sync)
        save_rotation(newer, edit)
    assert_close(load_rotation(LINEAR.model(), edit).state_dict(), tuned(LINEAR).state_dict())
    save_rotation(newer, edit)
    assert_close(load_rotation(LINEAR.model(), edit).state_dict(), newer.state_dict())
    assert len(contents(edit)) == 2


def test_a_rotation_on_the_hub(edit, hub):
    hub.repos["me/edit"] = Repo(private=False, commits={"1" * 40: contents(edit), "2" * 40: {}}, tags={"v1": "1" * 40})
    loaded = load_rotation(LINEAR.model(), "me/edit", revision="v1")
    assert_close(loaded.state_dict(), tuned(LINEAR).state_dict())
    with pytest.raises(WarpeditError, match=r"no rotation\.json"):
        load_rotation(LINEAR.model(), "me/edit")
