"""The page, in Chromium, as a person uses it."""

import zipfile

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.builders import photo, photos, write_folders
from tests.serve.clients import add, counts, files, ok, png, sideways, until
from warpedit import Editor

MARKUP = "<img src=x>"


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def card(page, name):
    return page.get_by_role("article", name=name, exact=True)


def new_class(page, name):
    page.get_by_label("Name of a new class").fill(name)
    page.keyboard.press("Enter")
    return card(page, name)


def choose(within, button, *contents):
    with within.page.expect_file_chooser() as chooser:
        press(within, button)
    chooser.value.set_files(
        [{"name": f"{n}.png", "mimeType": "image/png", "buffer": b} for n, b in enumerate(contents)]
    )


def told(page, news):
    expect(page.locator(".toast.news")).to_contain_text(news)


def drop(target, *paths):
    """As the desktop drops files and folders."""
    target.scroll_into_view_if_needed()
    box, session = target.bounding_box(), target.page.context.new_cdp_session(target.page)
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": box["x"] + 30, "y": box["y"] + 30, "data": data})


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
    told(page, "Went back")

    choose(trying, "Photo", png("oil"))
    expect(verdict).to_have_text("Unknown")
    press(page, "It’s something else…")
    page.get_by_role("dialog").get_by_role("textbox").fill("oil")
    page.keyboard.press("Enter")
    expect(verdict).to_have_text("oil")

    press(page, "Download")
    page.get_by_label("For Python").check()
    with page.expect_download() as download:
        press(page.get_by_role("dialog"), "Download")
    assert "model.safetensors" in zipfile.ZipFile(download.value.path()).namelist()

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
    keys.type("chee\n")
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
    press(dialog, "Go back to session 0")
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
    told(page, "Added 3 photos to nut")
    expect(page.locator(".toast.error")).to_contain_text("Skipped 1 file: notes.txt")
    choose(card(page, "mug"), "Add photos", png("mug", 9), b"broken")
    expect(page.locator(".toast.error").last).to_contain_text("1.png")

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


def test_typing_and_pasting_sentences(serve, visit):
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
