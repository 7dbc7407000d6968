"""Someone's own fine-tuned ResNet-18, held as a checkpoint and a list of names, gains a class."""

import json

import timm
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torchvision import models, transforms

from tests.builders import write_folders
from warpedit.data.sources import read_items

SIDE = 64
PREPARE = transforms.Compose(
    [transforms.Resize((SIDE, SIDE)), transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)]
)


def groceries(items, names, count):
    found = {name: [item for item in items if item.label == name] for name in names}
    return {name: [item.open() for item in some[:: len(some) // count][:count]] for name, some in found.items()}


def pixels_of(classes):
    return torch.stack([PREPARE(image) for images in classes.values() for image in images])


def fine_tuned(classes):
    """A plain training script. timm's ResNet-18 has the keys of torchvision's."""
    model = models.resnet18()
    model.load_state_dict(timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).state_dict())
    model.fc = nn.Sequential(nn.Dropout(0.1), nn.Linear(512, len(classes)))
    model.requires_grad_(False)
    tuned = nn.ModuleList([model.layer4[1], model.fc]).requires_grad_(True)
    optimizer = torch.optim.Adam(tuned.parameters(), 2e-3)
    pixels = pixels_of(classes)
    targets = torch.arange(len(classes)).repeat_interleave(len(pixels) // len(classes))
    for _ in range(3):
        for batch in torch.randperm(len(pixels)).split(16):
            optimizer.zero_grad()
            F.cross_entropy(model(pixels[batch]), targets[batch]).backward()
            optimizer.step()
    assert (model.eval()(pixels).argmax(1) == targets).float().mean() > 0.7
    return model, optimizer


def test_twelve_groceries_become_thirteen_from_the_command_line(cli, real_data, tmp_path):
    train, test = (read_items(real_data / "grocery" / f"{split}.parquet").items for split in ("train", "test"))
    names = sorted({item.label for item in train} - {"Leek"})[::7][:12]
    model, optimizer = fine_tuned(groceries(train, names, 8))
    torch.save(
        {"model": nn.DataParallel(model).state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "best.pth"
    )
    (tmp_path / "classes.txt").write_text("\n".join(names), encoding="utf-8")
    work, out = tmp_path / "work", tmp_path / "out"

    own = ["--weights", tmp_path / "best.pth", "--labels", tmp_path / "classes.txt"]
    preprocessing = ["--image-size", SIDE, "--crop", "none", "--mean", "0.5", "--std", "0.25"]
    started = cli("init", work, "--model", "torchvision/resnet18", *own, *preprocessing)
    assert started.code == 0, started.err
    assert "64 px, crop none, bilinear, mean 0.5,0.5,0.5" in " ".join(started.err.split())
    assert cli("add", work, write_folders(tmp_path / "new", groceries(train, ["Leek"], 5)), "--json").json
    assert cli("export", work, out, "--json").json

    config = json.loads((out / "config.json").read_bytes())
    exported = models.resnet18(num_classes=13).eval()
    exported.load_state_dict(load_file(out / "model.safetensors"), strict=True)
    assert config["label_names"] == [*names, "Leek"]
    old, leeks = groceries(test, names, 2), groceries(test, ["Leek"], 8)
    with torch.no_grad():
        before, after, new = model(pixels_of(old)), exported(pixels_of(old)), exported(pixels_of(leeks))
    torch.testing.assert_close(after[:, :12], before, atol=1e-4, rtol=1e-4)
    assert (after.argmax(1) == 12).float().mean() < 0.25 < (new.argmax(1) == 12).float().mean()
    photo = write_folders(tmp_path / "test", leeks) / "Leek" / "0.png"
    assert abs(cli("predict", work, photo, "--json").json[0]["score"] - new[0].softmax(0).max()) < 1e-4
