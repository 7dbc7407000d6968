import pytest
import torchvision
from huggingface_hub import ModelCard

from tests.builders import BASE, PROBES, contents, photos
from tests.export.cards import run_example
from tests.store.hub_standin import Repo
from warpedit import Editor
from warpedit.export.card_edits import with_edits

SHOP = "me/shop"


def card_of(hub):
    return ModelCard(hub.repos[SHOP].files()["README.md"].decode())


def test_the_licence_is_carried_over_and_the_owners_edits_are_kept(hub, model_folder):
    terms = b"---\nlicense: other\nlicense_name: lab-terms\nlicense_link: LICENSE.md\n---\n"
    hub.repos["lab/base"] = Repo(private=False)
    hub.repos["lab/base"].change(contents(model_folder) | {"README.md": terms})
    editor = Editor.create("lab/base", base=photos(BASE), tune="none")
    editor.push_to_hub(SHOP)
    card = card_of(hub)
    assert (card.data.base_model, card.data.license, card.data.license_name) == ("lab/base", "other", "lab-terms")
    assert card.data.license_link == "https://huggingface.co/lab/base/blob/main/LICENSE.md"

    card.data.tags, card.data.language = ["groceries"], "sv"
    card.text = card.text.replace("## Use", "For our shops only.\n\n## Use") + "\n## Contact\n\nAsk Ida.\n"
    hub.repos[SHOP].change({"README.md": str(card).encode(), "LICENSE": b"Ours"})
    for name in ("mug", "nut"):
        editor.add(photos([name]))
    editor.push_to_hub(SHOP)
    card = card_of(hub)
    assert (card.data.tags, card.data.language, card.data.license) == (["groceries"], "sv", "other")
    assert card.text.index("For our shops only.") < card.text.index("## Use") < card.text.index("Ask Ida.")
    assert [card.text.count(text) for text in ("This is session", "session 2", "session-2", "| nut |")] == [1] * 4
    assert hub.repos[SHOP].files()["LICENSE"] == b"Ours"


def test_a_card_written_before_the_first_push_stays_and_later_pushes_add_nothing_twice():
    theirs = "---\nlicense: mit\n---\n\n# My shop\n\nHello.\n\n```python\n# a comment\n\n\nx = 1\n```\n"
    fresh = "---\nlicense: apache-2.0\n---\n\n# me/shop\n\nSession {0}.\n\n## Use\n\n```python\nload({0})\n```\n".format
    first = with_edits(fresh(0), theirs, "")
    assert first.startswith(theirs)
    second = with_edits(fresh(1), first.replace("Hello.", "Hej."), first)
    assert second == with_edits(fresh(1), theirs.replace("Hello.", "Hej."), "")
    unsigned = second.partition("<!--")[0]
    assert with_edits(fresh(1), unsigned, second) == second


def test_a_torchvision_card_names_its_library_and_loads_from_the_hub(hub, tmp_path):
    model = torchvision.models.shufflenet_v2_x0_5(num_classes=4).eval()
    editor = Editor.create(model, labels=list("abcd"), image_size=32)
    editor.push_to_hub(SHOP, model_only=True)
    assert (card_of(hub).data.library_name, card_of(hub).data.pipeline_tag) == ("torchvision", "image-classification")
    PROBES[0].save(tmp_path / "photo.jpg")
    expected = {one["label"]: one["score"] for one in editor.predict(tmp_path / "photo.jpg")[0]["top"]}
    found = run_example(card_of(hub).text, tmp_path)["probabilities"].tolist()
    assert found == pytest.approx([expected[name] for name in "abcd"], abs=1e-4)
