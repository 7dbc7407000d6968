"""What a person does on the page."""

from playwright.sync_api import expect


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
        session.send(
            "Input.dispatchDragEvent",
            {"type": kind, "x": box["x"] + box["width"] - 30, "y": box["y"] + 30, "data": data},
        )


def complaint(page):
    return expect(page.locator(".toast.error").last)


def delete_example(page, name):
    card(page, name).locator(".example").first.click()
    press(card(page, name), "Delete")
    told(page, "Deleted 1")


def pick(page, typed):
    """Types in the dialog that asks for a class, and presses Enter."""
    page.get_by_role("dialog").get_by_role("textbox").fill(typed)
    page.keyboard.press("Enter")


def asks_before_leaving(page):
    return page.evaluate("!dispatchEvent(new Event('beforeunload', {cancelable: true}))")


def stop_watching(page):
    """The page no longer learns of others' changes by itself, as in the moment after one is made."""
    page.route("**/health", lambda route: None)
