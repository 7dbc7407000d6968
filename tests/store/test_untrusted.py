"""A workspace from a stranger, whose checksums are all in order."""

import hashlib
import json

import pytest
import safetensors.torch
import torch

from tests.builders import BASE, photos, scores
from tests.encoders.test_architectures import build
from warpedit import Editor, WarpeditError


def rewrite(work, change):
    content = json.loads((work / "warpedit.json").read_text())
    version, _ = content.pop("format"), content.pop("checksum")
    change(content)
    checksum = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    (work / "warpedit.json").write_text(json.dumps({"format": version, "checksum": checksum} | content))


def swap(work, entry, change):
    """Replace the file that the manifest's `entry` names with `change` of its bytes."""
    path = work / "state" / entry["name"]
    path.write_bytes(data := change(path.read_bytes()))
    entry.update(sha256=hashlib.sha256(data).hexdigest(), size=len(data))


def redescribe(work, change):
    def edit(data):
        change(description := json.loads(data))
        return json.dumps(description).encode()

    def both(content):
        swap(work, content["setups"][0]["description"], edit)
        content["sessions"][0]["files"][0] = content["setups"][0]["description"]

    rewrite(work, both)


@pytest.mark.parametrize("name", ["../outside.json", "/outside.json", "head-0123456789abcdef.pkl", "a\\b.json"])
def test_a_manifest_cannot_name_a_path(work, name):
    rewrite(work, lambda content: content["sessions"][0]["files"][-1].update(name=name))
    with pytest.raises(WarpeditError, match=r"files\.\d\.name"):
        Editor.load(work)


@pytest.mark.parametrize("pattern", ["state", "local", "state/classifier-*", "warpedit.json"])
def test_links_out_of_the_folder_are_refused(work, tmp_path, pattern):
    (inside,) = work.glob(pattern)
    inside.symlink_to(inside.rename(tmp_path / "outside"))
    with pytest.raises(WarpeditError, match=inside.name):
        Editor.load(work)


def test_a_newer_format_is_refused_by_name(work):
    (work / "warpedit.json").write_text('{"format": 99, "anything": "else"}')
    with pytest.raises(WarpeditError, match=r"version 99.*Upgrade"):
        Editor.load(work)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.update(architecture="hf-hub:me/other"), "architecture"),
        (lambda d: d["model_args"].update(checkpoint_path="weights.pkl"), "checkpoint_path"),
        (lambda d: d["model_args"].update(pretrained_cfg_overlay={"file": "weights.pkl"}), "pretrained_cfg_overlay"),
        (lambda d: d["model_args"].update(channels=[90_000] * 4), "far larger"),
        (lambda d: d["model_args"].update(layers=[90_000] * 4), "far larger"),
        (lambda d: d["model_args"].update(layers=[10**12] * 4), "limit"),
        (lambda d: d["preprocessing"].update(input_size=[3, 10**5, 10**5]), "input_size"),
        (lambda d: d["preprocessing"].update(crop_pct=1e-6), "crop_pct"),
    ],
)
def test_a_timm_description_cannot_load_files_or_demand_memory(work, loopback_only, change, message):
    redescribe(work, change)
    with pytest.raises(WarpeditError, match=message):
        Editor.load(work)


@pytest.fixture
def vit_work(tmp_path):
    Editor.create(build("ViTForImageClassification")[0], base=photos(BASE, 2)).save(tmp_path / "vit")
    return tmp_path / "vit"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d["config"].update(hidden_size=900_000), "far larger"),
        (lambda d: d["config"].update(num_hidden_layers=10**9), "limit"),
        (lambda d: d["config"].update(model_type="timm_wrapper"), "another model"),
        (lambda d: d["processor"].update(size={"height": 10**5, "width": 10**5}), "limit"),
    ],
)
def test_a_transformers_description_cannot_either(vit_work, loopback_only, change, message):
    redescribe(vit_work, change)
    with pytest.raises(WarpeditError, match=message):
        Editor.load(vit_work)


def test_settings_that_name_code_are_ignored_and_not_exported(vit_work, loopback_only, tmp_path):
    expected = scores(Editor.load(vit_work))
    code = {"auto_map": {"AutoConfig": "me/other--code.Config", "AutoImageProcessor": "me/other--code.Processor"}}
    kernels = {"_attn_implementation": "me/other", "attn_implementation": "me/other"}
    redescribe(vit_work, lambda d: (d["config"].update(code | kernels), d["processor"].update(code)))
    editor = Editor.load(vit_work)
    assert scores(editor) == expected
    editor.export(tmp_path / "out")
    assert not any("me/other" in path.read_text() for path in (tmp_path / "out").glob("*.json"))


def test_a_head_that_does_not_fit_is_refused(work):
    def narrow(data):
        return safetensors.torch.save(safetensors.torch.load(data) | {"head.weight": torch.ones(3, 2)})

    def classifier(content):
        return next(one for one in content["sessions"][0]["files"] if one["name"].startswith("classifier"))

    rewrite(work, lambda content: swap(work, classifier(content), narrow))
    with pytest.raises(WarpeditError, match="does not fit"):
        Editor.load(work)


def test_tuned_layers_are_found_after_a_library_renames_them(tmp_path, work):
    editor = Editor.load(work)
    editor.add(photos(["mug"]))
    editor.save(work)
    rewrite(
        work, lambda content: [layer.update(name=f"old.{layer['name']}") for layer in content["setups"][0]["layers"]]
    )
    assert scores(Editor.load(work)) == scores(editor)
