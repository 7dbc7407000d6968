"""Exports a backbone under a new head, and runs the code that its card gives."""

import contextlib
import io

import torch

from tests.builders import photo
from warpedit.encoders.loading import read_stock

PHOTO = photo("mug", size=(71, 50))


def with_one_more_class(backbone, folder):
    """Export with a random class after the model's own, and give its probabilities on the card's one input."""
    weight, bias = backbone.stock_head()
    features = backbone(backbone.prepare("A sentence." if backbone.kind == "text" else PHOTO)[None])[0]
    row = torch.randn_like(features) / features.norm()
    weight, bias = torch.cat([weight, row[None]]), torch.cat([bias, torch.tensor([0.5])])
    names = [*(backbone.labels or ["a", "b"]), "added"]
    folder.mkdir()
    backbone.write_stock(folder, weight, bias, names, {"format": "stock"})
    stock = read_stock(folder)
    assert (stock.labels, stock.library) == (names, backbone.stock_library)
    expected = backbone(backbone.probe(3)) @ weight.T + bias
    torch.testing.assert_close(stock.logits(stock.probe(3)), expected, atol=1e-4, rtol=1e-4)
    return dict(zip(names, (weight @ features + bias).softmax(0).tolist(), strict=True))


def stock_probabilities(backbone, folder):
    """What the card's own lines compute from the export in `folder`."""
    code, found = backbone.usage("."), {}
    assert "warpedit" not in code
    PHOTO.save(folder / "photo.jpg", format="PNG")
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):
        exec(code, found)
        if "classify" in found:
            answers = found["classify"]("A sentence." if backbone.kind == "text" else "photo.jpg", top_k=100)
            return {answer["label"]: answer["score"] for answer in answers}
    names = found["names"] if "names" in found else found["config"]["label_names"]
    return dict(zip(names, found["probabilities"].tolist(), strict=True))


def assert_exports(backbone, folder):
    expected = with_one_more_class(backbone, folder)
    found = stock_probabilities(backbone, folder)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
