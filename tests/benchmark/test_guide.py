"""The guide to the papers, as it is written, on a miniature data set and tiny models."""

import safetensors.torch

from tests.benchmark import miniatures
from tests.pages import run_page
from warpedit.benchmark.base_model import build_backbone
from warpedit.benchmark.recipe import load_recipe

SMALLER = {
    "--out runs/resnet20": "--out runs/resnet20 --method prototype --method gkeal --set protocol.draws=1 "
    "--set protocol.base_classes=4",
    '"hf-hub:timm/resnet18.a1_in1k", pretrained=True': '"test_resnet", zero_init_last=False',
}


def test_the_guide_to_the_papers(cli, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("warpedit.benchmark.runner.write_plots", lambda summary, out: None)
    miniatures.write("splits", tmp_path / "DATA")
    backbone = build_backbone(load_recipe("cifar100-resnet20", ["protocol.base_classes=4"]))
    (tmp_path / "recipes/weights").mkdir(parents=True)
    safetensors.torch.save_file(backbone.plain_state(), "recipes/weights/cifar100-resnet20.safetensors")
    _, names = run_page("docs/guides/papers.md", cli, capsys, SMALLER)
    assert "74.01 → 51.40" in (tmp_path / "runs/resnet20/results.md").read_text(encoding="utf-8")
    assert len(names["trainer"].evaluate(names["old_loader"] + names["new_loader"])["per_class"]) == 6
