"""Class names as a prior: from the text towers of SigLIP and CLIP, through the head, to a workspace and an export."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.builders import BASE, photos, scores
from tests.encoders.test_architectures import assert_pipeline_agrees
from tests.encoders.test_towers import PROCESSORS, build
from warpedit import Editor, WarpeditError
from warpedit.catalogue.heads.named import NamedHead
from warpedit.catalogue.heads.statistics import normalized
from warpedit.catalogue.heads.whitened import WhitenedHead
from warpedit.encoders.loading import load_backbone
from warpedit.encoders.text_towers import TextTower, caption

WORDS = ["<pad>", "<unk>", "a", "photo", "of", ".", *BASE, "mug", "cup", "nut", "red", "<end>"]


def tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing("$A <end>", special_tokens=[("<end>", len(WORDS) - 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")


def saved(folder, family="Siglip"):
    torch.manual_seed(0)
    model = build(family, vocab_size=len(WORDS), max_position_embeddings=12, eos_token_id=len(WORDS) - 1)
    for part in (model, PROCESSORS[family](), tokenizer()):
        part.save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    saved(path := tmp_path_factory.mktemp("siglip"))
    return path


def taught(folder, classes, **options):
    return Editor.create(folder, base=classes, **{"tune": "none"} | options)


@pytest.mark.parametrize("family", PROCESSORS)
def test_a_name_scores_photos_as_the_whole_model_does(tmp_path, family):
    model, names = saved(tmp_path, family), ["Red-Apple", "mug", "nut " * 40]
    backbone = load_backbone(tmp_path)
    ids = tokenizer()([caption(name) for name in names], padding="max_length", truncation=True, max_length=12)
    pixels = backbone.probe(3)
    both = model(input_ids=torch.tensor(ids["input_ids"]), pixel_values=pixels)
    features = backbone(pixels)
    lengths = getattr(model, "visual_projection", torch.nn.Identity())(features).norm(dim=1, keepdim=True)
    expected = both.image_embeds @ both.text_embeds.T
    torch.testing.assert_close(features @ backbone.text_tower(names).T / lengths, expected, atol=3e-3, rtol=0)
    live = load_backbone(model, processor=SimpleNamespace(image_processor=PROCESSORS[family](), tokenizer=tokenizer()))
    assert live.text_tower(names).equal(backbone.text_tower(names))


@pytest.mark.parametrize("name", ["red_bell_pepper", "Red-Bell-Pepper", "RedBellPepper", " red  bell pepper"])
def test_names_are_read_as_words(name):
    assert caption(name) == "a photo of red bell pepper."


def world(shots, classes=30, width=384):
    """A head of noisy shots, fresh examples with their labels, names that tell of the true means, and idle names."""
    dice = np.random.default_rng(0)
    means, telling, idle = dice.standard_normal((3, classes, width), np.float32)

    def drawn(rows):
        return 3 + means[rows] + 3.5 * dice.standard_normal((len(rows), width), np.float32)

    rows = np.arange(classes).repeat(np.resize(shots, classes))
    asked = np.arange(classes).repeat(100)
    head = WhitenedHead.fit(drawn(rows)[:, None], rows)
    return head, drawn(asked), asked, normalized(5 + means + telling), normalized(5 + idle)


def gains(shots, mixed=False):
    """Points over the photos alone, with telling names and with idle ones. With `mixed`, half tell, half are idle."""
    head, features, labels, telling, idle = world(shots)
    if mixed:
        telling[::2] = idle[::2]
    hits = [one.logits(features).argmax(1) == labels for one in (head, NamedHead(head, telling), NamedHead(head, idle))]
    return [100 * (one.mean() - hits[0].mean()) for one in hits[1:]]


def test_telling_names_help_and_idle_ones_do_little_harm():
    for shots, least in ([1], 15), ([1, 8], 5), ([5], 2):
        telling, idle = gains(shots)
        assert telling > least
        assert idle > -2
    assert gains([1], mixed=True)[0] > 5


def test_names_fade_as_photos_arrive():
    shifts = []
    for shots in (1, 10, 100):
        head, _, _, telling, _ = world([shots])
        cosines = (normalized(NamedHead(head, telling).readout.weight) * normalized(head.readout.weight)).sum(1)
        shifts.append(1 - cosines.mean())
    assert shifts[0] > 2 * shifts[1] > 8 * shifts[2] > 0


def test_a_name_that_its_photos_contradict_is_ignored():
    head, features, _, telling, _ = world([2])
    assert_allclose(NamedHead(head, -telling).logits(features), head.logits(features), atol=1e-5)


def test_left_out_logits_have_the_names_part():
    dice = np.random.default_rng(0)
    labels = np.arange(4).repeat(40)
    means = dice.standard_normal((4, 16), np.float32)
    features = (means[labels] + dice.standard_normal((160, 16), np.float32))[:, None]
    head = WhitenedHead.fit(features, labels)
    named = NamedHead(head, means + dice.standard_normal((4, 16), np.float32))
    by_names = named.logits(features[:, 0]) - head.logits(features[:, 0])
    found = named.left_out(features, labels) - head.left_out(features, labels)
    assert np.linalg.norm(found - by_names) < 0.2 * np.linalg.norm(by_names)


def test_every_change_ends_at_the_classifier_of_its_examples_and_names(folder, tmp_path, monkeypatch):
    shots, work = photos([*BASE, "mug", "nut"], 2), tmp_path / "work"
    editor = Editor.create(folder, empty=True)
    editor.add({name: shots[name] for name in BASE})
    first = scores(editor)
    editor.save(work)

    editor, read, reading = Editor.load(work), [], TextTower.__call__
    assert scores(editor) == first
    means = {name: editor.embed(some).mean(0) for name, some in shots.items()}
    telling = torch.tensor(normalized(means["mug"] - np.mean(list(means.values()), axis=0)))

    def read_names(tower, names):
        """A name counts only if its photos bear it out, which a random tower's does by chance. So "mug" is made to."""
        read.extend(names)
        vectors = reading(tower, names)
        return torch.stack([telling if name == "mug" else one for name, one in zip(names, vectors, strict=True)])

    monkeypatch.setattr(TextTower, "__call__", read_names)
    editor.add({"mug": shots["mug"], "nut": shots["nut"]})
    as_mug = scores(editor)
    editor.rename("mug", "cup")
    assert list(scores(editor).values()) != pytest.approx(list(as_mug.values()), abs=1e-4)
    editor.merge("nut", into="cheese")
    editor.forget(shots["apple"][:1])
    editor.move(shots["bread"][:1], to="red")
    editor.prune(keep=6)
    editor.save(work)
    assert read == ["mug", "nut", "cup", "red"]

    final = {"apple": shots["apple"][1:], "bread": shots["bread"][1:], "red": shots["bread"][:1], "cup": shots["mug"]}
    direct = scores(taught(folder, final | {"cheese": shots["cheese"] + shots["nut"]}))
    editor = Editor.load(work)
    assert scores(editor) == pytest.approx(direct, abs=1e-4)
    editor.rebuild(None, [one for some in shots.values() for one in some])
    assert scores(editor) == pytest.approx(direct, abs=1e-4)
    editor.rollback(1)
    assert scores(editor) == first
    editor.add({"mug": shots["mug"], "nut": shots["nut"]})
    assert scores(editor) == pytest.approx(as_mug, abs=1e-5)


def test_a_tuned_and_calibrated_model_exports_without_its_tower(folder, tmp_path):
    editor = taught(folder, photos(BASE, 4), tune="warp")
    editor.add(photos(["mug"], 2))
    editor.calibrate()
    assert isinstance(editor._version.classifier.head, NamedHead)
    assert_pipeline_agrees(editor, tmp_path / "out")
    assert b"text" not in (tmp_path / "out" / "model.safetensors").read_bytes()


def test_a_damaged_tower_is_named_and_stops_only_new_names(folder, tmp_path):
    taught(folder, photos(BASE, 2)).save(tmp_path)
    (file,) = tmp_path.glob("state/tower-*")
    file.write_bytes(file.read_bytes()[::-1])
    editor = Editor.load(tmp_path)
    editor.add(photos(["apple"], 1, first=5))
    before = scores(editor)
    with pytest.raises(WarpeditError, match=f"{file.name} is damaged"):
        editor.rename("apple", "nut")
    assert scores(editor) == before


@pytest.mark.parametrize("lacking", ["tokenizer", "tower", "head"])
def test_without_a_tokenizer_a_tower_or_the_whitened_head_names_play_no_part(tmp_path, lacking):
    model = saved(tmp_path / "model")
    if lacking == "tokenizer":
        (tmp_path / "model" / "tokenizer.json").unlink()
    elif lacking == "tower":
        state = {key: one for key, one in model.state_dict().items() if key.startswith("vision_model.")}
        model.save_pretrained(tmp_path / "model", state_dict=state)
    editor = taught(tmp_path / "model", photos(BASE, 1), head="prototype" if lacking == "head" else None)
    before = list(scores(editor).values())
    editor.rename("apple", "mug")
    editor.save(tmp_path / "work")
    assert list(scores(editor).values()) == before
    assert json.loads((tmp_path / "work" / "warpedit.json").read_bytes())["setups"][0]["text_tower"] is None
