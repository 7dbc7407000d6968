"""The page, in Chromium, as a person uses it."""

import errno
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.builders import contents, photo, photos, write_folders
from tests.encoders.text_builders import sentences
from tests.serve.browsing import (
    asks_before_leaving,
    card,
    choose,
    complaint,
    delete_example,
    drop,
    new_class,
    pick,
    press,
    stop_watching,
    told,
)
from tests.serve.clients import add, counts, files, ok, png, sideways, until
from warpedit import Editor

MARKUP = "<img src=x>"


def test_teach_try_correct_undo_and_download(serve, visit):
    client = serve("empty")
    page = visit(client)
    trying, verdict = page.get_by_role("region", name="Try it"), page.locator(".verdict strong")
    for name, subject in {MARKUP: "apple", "a/b": "bread"}.items():
        choose(new_class(page, name), "Add photos", *(png(subject, index) for index in range(6)))
        told(page, f"Added 6 photos to {name}")
    expect(card(page, "a/b").locator("img[src^=blob]")).to_have_count(6)
    expect(page.locator(".segments [aria-pressed=true]")).to_have_text("Normal")

    with page.expect_response("**/predict?*") as reply:
        choose(trying, "Photo", sideways(photo("apple")))
    expect(verdict).to_have_text(MARKUP)
    expect(page.locator(".nearest img")).to_have_count(3)
    assert reply.value.json()[0]["top"] == ok(client.post("/predict", content=png("apple")))[0]["top"]
    press(page, "It’s this: a/b")
    told(page, "Moved 1 photo to a/b")
    assert counts(client.work) == {MARKUP: 5, "a/b": 7}
    press(page.locator(".toast"), "Undo")
    told(page, "Undid: Moved 1 photo to a/b")

    choose(trying, "Photo", png("oil"))
    expect(verdict).to_have_text("Unknown")
    press(page, "It’s something else…")
    page.get_by_role("dialog").get_by_role("textbox").fill("oil")
    page.keyboard.press("Enter")
    expect(verdict).to_have_text("oil")

    press(page, "Download")
    expect(page.locator(".option", has_text="never says “unknown”")).to_contain_text(["For Python", "Plain ONNX"])
    page.get_by_label("For Python").check()
    with page.expect_download() as download:
        press(page.get_by_role("dialog"), "Download")
    assert "model.safetensors" in zipfile.ZipFile(download.value.path()).namelist()
    complaint(page).to_contain_text("what a single photo was, for oil.")

    for undone, left in [("oil", {MARKUP: 6, "a/b": 6}), ("a/b", {MARKUP: 6}), (MARKUP, {})]:
        press(page.locator("#tools"), "Undo")
        expect(card(page, undone)).to_have_count(0)
        assert counts(client.work) == left
    press(page, "Redo")
    expect(card(page, MARKUP)).to_be_visible()
    assert page.locator("img[src=x]").count() == 0


def test_tidy_up_from_the_keyboard_and_by_dragging(client, visit):
    ok(client.post("/add", data={"label": "pome"}, files=files("apple", 6, first=10)))
    page = visit(client)
    keys, dialog = page.keyboard, page.get_by_role("dialog")
    expect(page.get_by_role("region", name="Mix-ups")).to_contain_text("is taken for")

    card(page, "bread").locator(".example").last.press("Space")
    keys.press("Tab")
    keys.press("Enter")
    keys.type("cheese\n")
    told(page, "Moved 1 photo to cheese")
    card(page, "bread").locator(".example").first.press("Space")
    keys.press("Delete")
    told(page, "Deleted 1 photo")
    card(page, "bread").locator(".example").first.drag_to(card(page, "apple"))
    told(page, "Moved 1 photo to apple")
    card(page, "bread").get_by_label("Rename").press("Enter")
    keys.type("loaf\n")
    told(page, "Renamed bread to loaf")
    card(page, "pome").get_by_label("Merge into another class").press("Enter")
    dialog.get_by_role("button", name="apple").press("Enter")
    told(page, "Merged pome into apple")
    card(page, "cheese").get_by_label("Remove this class").press("Enter")
    told(page, "Removed cheese")
    assert counts(client.work) == {"apple": 13, "loaf": 3}

    press(page, "History")
    press(dialog, "Go back to: The start")
    expect(card(page, "bread")).to_contain_text("6 photos")
    keys.press("Control+z")
    expect(card(page, "loaf")).to_contain_text("3 photos")


def test_the_camera_is_seen_whole_and_unmirrored_on_a_phone(client, visit, arrow, monkeypatch):
    tried, predict = [], Editor.predict

    def watched(editor, inputs, **options):
        tried.append(inputs[0].open())
        return predict(editor, inputs, **options)

    monkeypatch.setattr(Editor, "predict", watched)
    phone = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}
    page = visit(client, permissions=["camera"], **phone)
    name = "arrow" * 30
    press(new_class(page, name), "Camera")
    press(page, "Take a photo")
    expect(page.locator("video")).to_have_class("mirrored")
    page.get_by_role("button", name="Add").filter(has_text="photo").last.click()
    told(page, "Added 1 photo")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    press(page, "Try it")
    press(page, "Live camera")
    expect(page.locator(".nearest figcaption").first).to_have_text(name)
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    [taught] = (client.work / "local" / "thumbnails").iterdir()
    for image, size in [(Image.open(taught), (256, 144)), (tried[0], (1280, 720))]:
        assert image.size == size
        assert np.abs(np.asarray(image.convert("L"), float) - np.asarray(arrow.resize(size))).mean() < 4


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("", "not allowed to use the camera"),
        (
            "navigator.mediaDevices.getUserMedia = async () => { throw new DOMException('', 'NotFoundError') }",
            "No camera",
        ),
    ],
    ids=["refused", "absent"],
)
def test_without_a_camera_it_says_why_and_files_work(script, reason, client, visit):
    page = visit(client, script=script)
    press(card(page, "apple"), "Camera")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text(reason)
    choose(page.get_by_role("dialog"), "Choose photos", png("apple", 20))
    told(page, "Added 1 photo to apple")


def test_drops_errors_and_a_reload_during_an_add(client, visit, gate, tmp_path):
    root = write_folders(tmp_path / "dropped", photos(["mug", "nut"], 3))
    (root / "mug" / ".DS_Store").write_bytes(b"clutter")
    (root / "mug" / "notes.txt").write_text("no photo")
    page = visit(client)
    drop(page.locator(".creator"), root)
    told(page, "Added 6 photos to mug and nut")
    complaint(page).to_contain_text("dropped/mug/notes.txt")

    held = gate("add")
    oil = sorted((write_folders(tmp_path / "more", photos(["oil"], 4)) / "oil").iterdir())
    drop(new_class(page, "oil"), *oil)
    expect(page.get_by_role("progressbar")).to_be_visible()
    until(lambda: held.calls)
    page.reload()
    expect(card(page, "oil")).to_contain_text("0 photos")
    expect(page.get_by_role("progressbar")).to_be_visible()
    held.open()
    expect(card(page, "oil")).to_contain_text("4 photos")
    drop(card(page, "oil"), *oil)
    told(page, "already has")
    assert list(counts(client.work).items())[3:] == [("mug", 3), ("nut", 3), ("oil", 4)]
    client.stop()
    expect(page.locator("#banner")).to_contain_text("cannot be reached")


def test_typing_and_pasting_sentences(serve, visit, tmp_path):
    client = serve("text")
    page = visit(client)
    new_class(page, "odd")
    page.keyboard.insert_text(f"{MARKUP}\n\n007\n")
    page.keyboard.press("Enter")
    told(page, "Added 2 sentences to odd")
    expect(card(page, "odd").get_by_role("button", name=MARKUP)).to_have_text(MARKUP)
    page.get_by_label("A sentence to try").fill("007")
    expect(page.locator(".nearest q").first).to_have_text("007")
    press(page, "It’s this: refund")
    told(page, "Moved 1 sentence to refund")
    field = card(page, "weather").get_by_role("textbox")
    field.fill("007")
    field.press("Enter")
    expect(page.locator(".toast.error")).to_contain_text("refund")
    expect(field).to_have_value("007")
    expect(field).to_have_accessible_name("Sentences for weather")
    assert asks_before_leaving(page)

    (tmp_path / "greeting.txt").write_text("hello there\n\nhi, you\n")
    (tmp_path / "table.csv").write_text("text,label\nsoup please,food\nmore bread,food\n")
    for name, label in [("greeting.txt", "greeting"), ("table.csv", "food")]:
        drop(page.locator(".creator"), tmp_path / name)
        told(page, f"Added 2 sentences to {label}")

    ok(client.post("/remove", json={"name": "weather"}))
    expect(card(page, "weather")).to_contain_text("0 sentences")
    expect(field).to_have_value("007")

    press(page, "Download")
    options = page.locator(".option")
    expect(options).to_contain_text(["never says “unknown”"] * 2)
    expect(options.first).not_to_contain_text(re.compile("(?<!sentence-)transformers"))


def test_a_token_a_read_only_server_and_a_models_own_classes(serve, visit):
    client = serve("own", token="secret", read_only=True)
    page = visit(client)
    for token in ("wrong", "secret"):
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        if token == "wrong":
            expect(page.get_by_text("not accepted")).to_be_visible()
    expect(page.locator("#status")).to_have_text("Read-only")
    own = Editor.load(client.work).classes()[11]["name"]
    page.get_by_label("Find a class").fill(own)
    expect(page.locator(".own .row")).to_have_text([own])
    choose(page.get_by_role("region", name="Try it"), "Photo", png("apple"))
    expect(page.locator(".rank")).to_have_count(5)
    expect(page.get_by_role("button", name="Add class").or_(page.locator(".answer button"))).to_have_count(0)
    page.goto(f"{client.url}/docs")
    expect(page.get_by_role("heading", name="POST /add")).to_be_visible()


def test_a_change_from_elsewhere_appears_and_a_large_class_opens(client, visit):
    page = visit(client)
    expect(card(page, "apple")).to_be_visible()
    ok(add(client, "mug", 18))
    press(card(page, "mug"), "3 more")
    expect(card(page, "mug").locator(".example")).to_have_count(18)


def test_undo_never_takes_back_the_work_of_another_tab_or_a_command(client, visit, cli, folders):
    first, second = visit(client), visit(client)
    stop_watching(first)
    delete_example(first, "apple")
    choose(card(second, "bread"), "Add photos", png("bread", 20))
    told(second, "Added 1 photo to bread")
    press(first.locator(".toast"), "Undo")
    complaint(first).to_contain_text("Another tab or a command")
    expect(card(first, "bread")).to_contain_text("7 photos")
    first.keyboard.press("Control+z")  # now it has seen the other tab's change
    complaint(first).to_contain_text("Another tab or a command")
    assert counts(client.work) == {"apple": 5, "bread": 7, "cheese": 6}

    assert cli("add", client.work, folders("more", ["mug"])).code == 0
    delete_example(first, "cheese")
    first.keyboard.press("Control+z")
    told(first, "Undid: Deleted 1 photo")
    expect(first.locator("#tools").get_by_role("button", name="Undo")).to_be_disabled()
    assert counts(client.work) == {"apple": 5, "bread": 7, "cheese": 6, "mug": 5}

    ok(add(client, "mug", 2, first=10))
    card(first, "mug").get_by_label("Remove this class").click()
    complaint(first).to_contain_text("nothing was done")
    assert counts(client.work)["mug"] == 7


def test_good_photos_count_when_others_fail_and_folders_are_read_as_the_command_reads_them(
    client, visit, cli, folders, originals, tmp_path
):
    root = folders("shop", ["mug", "nut"])
    (root / "README.md").write_text("Photos of the shop")
    (root / "nut" / "4.png").rename(root / "nut" / "no suffix")
    page = visit(client)
    drop(page.locator(".creator"), root)
    told(page, "Added 10 photos to mug and nut")
    complaint(page).to_contain_text("shop/README.md")
    by_command = shutil.copytree(originals("taught"), tmp_path / "by command")
    assert cli("add", by_command, root).code == 0
    assert counts(client.work) == counts(by_command)

    flawed = folders("flawed", ["oil"])
    (flawed / "oil" / "damaged.png").write_bytes(png("oil", 9)[:200])
    (flawed / "oil" / "taken.png").write_bytes(png("apple"))
    drop(page.locator(".creator"), flawed)
    told(page, "Added 5 photos to oil")
    complaint(page).to_contain_text("flawed/oil/damaged.png")
    complaint(page).to_contain_text("flawed/oil/taken.png: it is already in apple")
    expect(page.locator(".toast.error")).to_have_count(1)  # the first drop's has gone

    photo("cover").save(root / "cover.png")
    drop(page.locator(".creator"), root)
    complaint(page).to_contain_text("shop/cover.png")
    complaint(page).not_to_contain_text(re.compile("--|`|DATA"))


def test_camera_shots_are_kept_until_they_are_saved_or_discarded(client, visit, monkeypatch):
    def full(editor, path):
        raise OSError(errno.ENOSPC, "No space left on device")

    page = visit(client, permissions=["camera"])
    apple, dialog = card(page, "apple"), page.get_by_role("dialog")
    assert not asks_before_leaving(page)
    press(apple, "Camera")
    page.get_by_role("button", name="Take a photo").and_(page.locator(":enabled")).press("Enter")
    expect(dialog.locator(".strip img")).to_have_count(1)
    page.keyboard.press("Escape")
    expect(apple).to_contain_text("1 photo not saved yet")
    assert asks_before_leaving(page)

    with monkeypatch.context() as patch:
        patch.setattr(Editor, "save", full)
        press(apple, "Save")
        complaint(page).to_contain_text("disk is full")
    for action in ("Discard", "Remove this class"):
        press(apple, action)
        press(dialog, "Cancel")
    press(apple, "Save")
    told(page, "Added 1 photo to apple")
    expect(page.locator(".toast.error")).to_have_count(0)
    expect(page.locator("#status")).to_have_text("Saved")
    assert not asks_before_leaving(page)


def test_a_rename_or_a_removal_holds_whatever_is_under_way(client, visit, gate):
    page, held = visit(client), gate("add")
    for name in ("mug", "nut"):
        choose(new_class(page, name), "Add photos", png(name, 0), png(name, 1))
        expect(card(page, name)).to_contain_text("Learning 2 photos")
    press(card(page, "mug"), "Rename")
    pick(page, "cup")
    press(card(page, "nut"), "Remove this class")
    held.open()
    told(page, "Removed nut")
    expect(page.get_by_role("article").get_by_role("heading")).to_have_text(["apple", "bread", "cheese", "cup"])

    stop_watching(page)
    card(page, "apple").locator(".example").first.click()
    press(page, "Move")
    bread = page.get_by_role("dialog").get_by_role("button", name="bread")
    expect(bread).to_be_visible()
    ok(client.post("/rename", json={"old": "bread", "new": "loaf"}))
    bread.click()
    told(page, "Moved 1 photo to loaf")
    assert counts(client.work) == {"apple": 5, "loaf": 7, "cheese": 6, "cup": 2}


def test_a_typed_name_is_taken_whole_and_an_emptied_class_stays(client, visit):
    ok(add(client, "cardboard", 2))
    page = visit(client)
    card(page, "cardboard").locator(".example").first.click()
    press(page, "Move")
    pick(page, "car")
    told(page, "Moved 1 photo to car")
    assert list(counts(client.work).items())[3:] == [("cardboard", 1), ("car", 1)]

    delete_example(page, "cardboard")
    told(page, "cardboard has no photos left, and stays as a draft")
    expect(card(page, "cardboard")).to_contain_text("0 photos")
    press(page.locator(".toast"), "Undo")
    expect(card(page, "cardboard")).to_contain_text("1 photo")

    press(card(page, "car"), "Rename")
    pick(page, "apple")
    complaint(page).to_have_text("There is already a class called apple. Choose another name, or merge the two.")
    press(page, "History")
    expect(page.locator(".timeline strong")).to_have_text(
        [
            "Undid: Deleted 1 photo of cardboard",
            "Deleted 1 photo of cardboard",
            "Moved 1 photo to car",
            "Added 2 photos: cardboard",
            "The start",
        ]
    )


def test_another_form_of_a_name_is_that_class_and_a_look_alike_is_named(client, visit, folders):
    page = visit(client)
    new_class(page, "apple.")
    expect(page.get_by_role("article").get_by_role("heading")).to_have_text(["apple", "bread", "cheese"])
    root = folders("more", ["bread", "Apples"], 2, first=20)
    (root / "bread").rename(root / "bread,")
    drop(page.locator(".creator"), root)
    told(page, "Added 4 photos")
    complaint(page).to_contain_text("'Apples' becomes a new class, separate from 'apple'")
    assert counts(client.work) == {"apple": 6, "bread": 8, "cheese": 6, "Apples": 2}


def test_built_in_classes_are_offered_as_such_and_learn(serve, visit):
    client = serve("imagenet")
    page, before = visit(client), counts(client.work)
    dialog = page.get_by_role("dialog")
    choose(page.get_by_role("region", name="Try it"), "Photo", png("ant"))
    press(page, "It’s something else…")
    pick(page, "ant")
    told(page, "Added 1 photo to ant")
    expect(card(page, "ant, emmet, pismire")).to_contain_text("Built-in")

    card(page, "ant, emmet, pismire").locator(".example").click()
    press(page, "Move")
    dialog.get_by_role("textbox").fill("pismire")
    expect(dialog).to_contain_text("No other class matches")
    dialog.get_by_role("textbox").fill("carton")
    expect(dialog.locator(".choice").first).to_have_accessible_name("carton Built-in")
    expect(dialog).not_to_contain_text("New class")
    page.keyboard.press("Enter")
    told(page, "Moved 1 photo to carton")
    assert counts(client.work) == before | {"carton": 1}


def test_a_long_list_is_searched_loosely_and_keeps_a_new_class_in_view(serve, visit):
    page = visit(serve("many"))
    expect(page.get_by_role("article")).to_have_count(20)
    page.get_by_label("Find a class").fill("American Goldfinch")
    expect(page.get_by_role("article").get_by_role("heading")).to_have_text(["047.American_Goldfinch"])
    page.get_by_label("Find a class").fill("")
    choose(page.get_by_role("region", name="Try it"), "Photo", png("zebra"))
    press(page, "It’s something else…")
    pick(page, "zebra")
    told(page, "Added 1 photo to zebra")
    expect(card(page, "zebra")).to_contain_text("1 photo")
    choose(new_class(page, "yak"), "Add photos", png("yak"))
    told(page, "Added 1 photo to yak")
    expect(card(page, "yak")).to_be_in_viewport()
    expect(new_class(page, "047.American_Goldfinch")).to_contain_text("1 photo")
    expect(card(page, "047.American_Goldfinch")).to_be_in_viewport()


def test_never_stays_never(serve, visit):
    client = serve("empty")
    ok(add(client, "apple", 1))
    page = visit(client)
    press(page, "Never")
    told(page, "Set “unknown” to Never")
    choose(card(page, "apple"), "Add photos", *(png("apple", index) for index in range(1, 13)))
    told(page, "Added 12 photos")
    expect(page.locator(".segments [aria-pressed=true]")).to_have_text("Never")
    assert ok(client.post("/predict", content=png("oil")))[0]["label"] == "apple"


@pytest.mark.parametrize(("width", "height"), [(320, 568), (568, 320), (844, 390)])
def test_a_small_phone_reaches_everything_and_the_camera_stops_when_it_is_left(width, height, serve, visit, library):
    client = serve(library=library)
    counting = """
        const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
        window.streams = [];
        navigator.mediaDevices.getUserMedia = async (wish) => streams[streams.push(await open(wish)) - 1];
    """
    phone = {"viewport": {"width": width, "height": height}, "has_touch": True, "is_mobile": True}
    page = visit(client, script=counting, permissions=["camera"], **phone)
    card(page, "apple").locator(".example").first.click()
    assert page.evaluate("document.documentElement.scrollWidth") == width
    for one_line in card(page, "cheese").locator("h3, footer button span").all():
        assert one_line.bounding_box()["height"] < 30
    press(card(page, "bread"), "Camera")
    for name in ("Take a photo", "Add photos", "Close"):
        expect(page.get_by_role("dialog").get_by_role("button", name=name)).to_be_in_viewport(ratio=1)
    page.keyboard.press("Escape")
    press(page, "Try it")
    press(page, "Live camera")
    expect(page.locator(".verdict")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == width
    press(page, "Classes")
    until(lambda: page.evaluate("streams.length && streams.every((stream) => !stream.active)"))

    press(page, "Library")
    page.locator(".matches button").first.click()
    for answer in page.locator(".answering button").all():
        expect(answer).to_be_in_viewport(ratio=1)
    assert page.locator(".answering").bounding_box()["height"] < 64
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_every_mix_up_is_listed_with_the_photos_that_were_mistaken(serve, visit):
    client = serve("empty")
    for index, name in enumerate(["a", "b", "c", "d", "e", "f"]):
        ok(client.post("/add", data={"label": name}, files=files("apple", 4, first=4 * index)))
    confusions = ok(client.get("/confusions"))
    assert 5 < len(confusions) <= 20
    rows = visit(client).locator(".mixup")
    expect(rows).to_contain_text([f"{one['label']} is taken for {one['taken_for']}" for one in confusions])
    sources = {example["id"]: example["source"] for example in ok(client.get("/examples"))}
    for row, confusion in zip(rows.all(), confusions, strict=True):
        expect(row.locator("img[src^=blob]")).to_have_count(confusion["count"])
        titles = [example.get_attribute("title") for example in row.locator(".example").all()]
        assert titles == [sources[example] for example in confusion["examples"]]


def test_none_of_these_is_kept_and_can_be_taken_back(serve, visit):
    client = serve("empty")
    for name in ("apple", "bread"):
        ok(add(client, name))
    page = visit(client)
    choose(page.get_by_role("region", name="Try it"), "Photo", png("apple", 0))
    expect(page.locator(".verdict strong")).to_have_text("apple")
    press(page, "None of these")
    told(page, "none of these")
    expect(page.locator(".verdict strong")).to_have_text("Unknown")
    assert counts(client.work) == {"apple": 4, "bread": 5}
    page.get_by_text("1 photo that you said no to").click()
    expect(page.locator(".rejected img[src^=blob]")).to_have_count(1)
    press(page, "Take back")
    told(page, "Took back")
    assert Editor.load(client.work).examples(rejected=True) == []
    press(page, "History")
    steps = page.locator(".timeline strong")
    expect(steps).to_contain_text(["Took back the no to 1 photo", "Said “none of these” to 1 photo"])


def test_from_five_photos_and_a_library_to_a_reviewed_class(serve, visit, library):
    before = contents(library)
    client = serve("empty", library=library)
    page = visit(client)
    keys, tiles = page.keyboard, page.get_by_role("group", name="Matches").get_by_role("button")
    summary = page.locator(".ordering").get_by_role("status")

    def names():
        return [tile.get_attribute("aria-label") for tile in tiles.all()]

    choose(new_class(page, "mug"), "Add photos", *(png("mug", index) for index in range(5)))
    press(card(page, "mug"), "Find more")
    expect(tiles.locator("img[src^=blob]")).to_have_count(48)
    expect(page.get_by_role("region", name="Library")).to_contain_text("1 file could not be read")
    assert {Path(name).parent.name for name in names()[:8]} == {"mug"}

    confirmed = names()[:4]
    tiles.nth(0).click()
    tiles.nth(3).click(modifiers=["Shift"])
    press(page, "Yes, mug")
    expect(summary).to_contain_text("9 yes, 0 no")
    assert len(names()) == 44
    assert not set(confirmed) & set(names())

    refused = names()[-3:]
    for key in ("End", "Shift+ArrowLeft", "Shift+ArrowLeft", "n"):
        keys.press(key)
    expect(summary).to_contain_text("9 yes, 3 no")
    confirmed += names()[:1]
    keys.press("Home")
    keys.press("y")
    expect(summary).to_contain_text("10 yes, 3 no")

    editor = Editor.load(client.work)
    assert {example["source"] for example in editor.examples()[5:]} == {str(library / name) for name in confirmed}
    rejected = {(one["source"], one["label"]) for one in editor.examples(rejected=True)}
    assert rejected == {(str(library / name), "mug") for name in refused}
    ranking = editor.find(library, label="mug", top=None, answered=False)
    assert [str(library / name) for name in names()] == [one["input"] for one in ranking]
    assert [Path(one["input"]).parent.name for one in ranking if one["match"]] == ["mug"] * 7

    keys.press("Control+z")
    expect(summary).to_contain_text("9 yes, 3 no")
    press(page, "Worth asking")
    expect(summary).to_contain_text("teach it most")
    questions = Editor.load(client.work).review(library, label="mug", count=60)
    assert [str(library / name) for name in names()] == [one["input"] for one in questions]
    assert contents(library) == before

    photo("mug", 50).save(library / "new.png")
    press(page, "Look for new files")
    expect(page.locator("#library .tally")).to_have_text("49 photos in library")


def test_a_library_of_sentences_on_a_phone(serve, visit, tmp_path):
    unlabelled = [MARKUP, *(f"{one} today" for held in sentences(["refund", "food"]).values() for one in held)]
    (tmp_path / "messages.txt").write_text("\n".join(unlabelled))
    client = serve("text", library=tmp_path / "messages.txt")
    page = visit(client, viewport={"width": 320, "height": 568}, has_touch=True, is_mobile=True)
    press(page, "Library")
    press(page, MARKUP)
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    press(page, "No")
    told(page, "Said no to 1 sentence for refund")
    assert [one["source"] for one in Editor.load(client.work).examples(rejected=True)] == [MARKUP]
