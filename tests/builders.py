"""Tiny models and synthetic photos, built on the spot."""

import zlib
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

from warpedit import Editor


def photo(name, index=0, size=(48, 40)):
    """A noisy pattern of colours that belongs to the class `name`."""
    key = zlib.crc32(name.encode())
    pattern = np.random.default_rng(key).uniform(0, 255, 3) + np.random.default_rng(key).normal(0, 50, (2, 2, 3))
    noisy = np.kron(pattern, np.ones((4, 4, 1))) + np.random.default_rng([key, index]).normal(0, 14, (8, 8, 3))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def photos(names, count=5, first=0):
    return {name: [photo(name, index) for index in range(first, first + count)] for name in names}


def write_folders(root, classes):
    for name, images in classes.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        for index, image in enumerate(images):
            image.save(root / name / f"{index}.png")
    return root


def tiny_timm(name="test_resnet", num_classes=12, **options):
    """Random weights, with BatchNorm statistics and a head that spread the photos out as trained ones do."""
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=num_classes, **options)
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.weight.fill_(1)
                module.momentum = 1.0
        if name == "test_resnet":
            model.train()(torch.randn(32, 3, 4, 4).repeat_interleave(8, 2).repeat_interleave(8, 3))
            if num_classes:
                model.fc.weight.normal_(0, 0.3)
    return model.eval()


BASE = ("apple", "bread", "cheese")


def new_editor(head="whitened", tune=None, **options):
    """An editor on BASE, or on the model's own twelve classes for the head "appended"."""
    if head != "appended":
        options |= {"base": photos(BASE, 6), "head": head}
    return Editor.create(tiny_timm(), tune=tune, image_size=32, **options)


PROBES = [photo(name, 99) for name in (*BASE, "mug", "nut", "oil", "other")]


def scores(editor, images=PROBES):
    """Every class's probability on each image, keyed by image and class name."""
    answers = editor.predict(images, top=10_000)
    return {(index, one["label"]): one["score"] for index, answer in enumerate(answers) for one in answer["top"]}


def contents(folder):
    """Every file's bytes, to show that a folder did not change."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
