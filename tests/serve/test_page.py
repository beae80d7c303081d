"""The page, in headless Chromium."""

import json
import shlex
import shutil
import subprocess

import pytest
from fastapi.responses import HTMLResponse
from PIL import ExifTags, Image
from playwright.sync_api import expect, sync_playwright
from typer.testing import CliRunner

from runtime.cli import app
from tests.serve.serving import running, serving

expect.set_options(timeout=60_000)
AWKWARD = """<img src=x onerror="document.title='run'"> it's $(a) `b` \\"""


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser, client):
    """The page, which may raise no error, break no content policy and ask no other host for anything."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on("request", lambda each: "://127.0.0.1:" in each.url or faults.append(each.url))
        page.goto(str(client.base_url))
        expect(page.locator("#server")).to_contain_text("fast")
        yield page
    assert faults == []


def found(page):
    """Wait for the search, and give the number of boxes."""
    expect(page.locator("#status")).to_contain_text("found in")
    return int(page.text_content("#status").split()[0])


def search(page, file, prompts, threshold="0.05"):
    page.fill("#prompts", prompts)
    page.fill("#threshold", threshold)
    page.set_input_files("#file", file)
    expect(page.locator("#status")).to_contain_text(f"found in {file.name}")
    return found(page)


def copied(page, language):
    page.get_by_label(language, exact=True).check()
    page.click("#copy")
    return page.evaluate("navigator.clipboard.readText()")


def pixels(page):
    return page.evaluate("document.getElementById('view').toDataURL()")


def test_the_threshold_and_masks_change_the_picture(page, engine, cat_file):
    assert search(page, cat_file, "cat\n\neye") == len(engine.detect(cat_file, ["cat", "eye"], 0.05)) > 0
    boxes = pixels(page)
    for threshold in (0.01, 0.99):
        page.fill("#threshold", str(threshold))
        assert found(page) == len(engine.detect(cat_file, ["cat", "eye"], threshold))
    plain, best = pixels(page), engine.detect(cat_file, ["cat", "eye"], 0.01)[0]
    expect(page.locator("#classes tbody tr", has_text=best.label)).to_have_text(f"{best.label}0{best.score:.2f}")
    page.fill("#threshold", "0.05")
    found(page)
    assert pixels(page) == boxes != plain
    page.check("#masks")
    found(page)
    assert pixels(page) not in (boxes, plain)


def test_masks_are_decoded_exactly(page, engine, cat):
    masks = engine.detect(cat, "cat", 0, 1, masks=True).masks
    script = """async (mask) => {
        const pen = new OffscreenCanvas(mask.size[1], mask.size[0]).getContext("2d");
        pen.fill((await import("./page/masks.js")).maskPath(mask));
        return pen.getImageData(0, 0, mask.size[1], mask.size[0]).data.filter((_, index) => index % 4 === 3).join();
    }"""
    assert masks[0].any()
    assert [each == "255" for each in page.evaluate(script, masks.rle(0)).split(",")] == masks[0].ravel().tolist()


def test_a_drawn_example_and_the_copied_code_give_the_same_answer(page, cat, coffee, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(cat).rotate(90, expand=True).save(tmp_path / "it's a cat.jpg", exif=exif)
    Image.fromarray(coffee).save(tmp_path / "-cup; 1.png")
    search(page, tmp_path / "it's a cat.jpg", f"cup\n{AWKWARD}")
    area = page.locator("#view").bounding_box()
    scale = area["width"] / cat.shape[1]
    page.mouse.move(area["x"] + 400 * scale, area["y"] + 290 * scale)
    page.mouse.down()
    page.mouse.move(area["x"] + 90 * scale, area["y"] + 40 * scale)
    page.mouse.up()
    page.keyboard.type("my cat")
    count = search(page, tmp_path / "-cup; 1.png", f"cup\n{AWKWARD}")
    assert page.locator("#classes td:first-child").all_text_contents() == ["cup", AWKWARD, "my cat"]
    assert (page.title(), page.locator("img").count()) == ("ovdet", 0)

    code, names = copied(page, "Python"), {}
    assert """Example("it's a cat.jpg", [90, 40, 400, 290])""" in code
    exec(code, names)
    expected = names["found"].to_dict()["detections"]
    assert len(expected) == count > 0
    result = CliRunner().invoke(app, [*shlex.split(copied(page, "Command"))[1:], "--jsonl", "out.jsonl"])
    assert result.exit_code == 0
    assert json.loads((tmp_path / "out.jsonl").read_text())["detections"] == expected
    answer = subprocess.check_output(f"{copied(page, 'curl')} --silent --noproxy '*'", shell=True)
    assert json.loads(answer)["detections"] == expected


def test_a_dropped_photo_and_a_vocabulary(page, jpeg, pets):
    page.fill("#threshold", "0.05")
    page.select_option("#vocabulary", "pets")
    script = (
        "(bytes) => { const d = new DataTransfer(); d.items.add(new File([new Uint8Array(bytes)], 'a.jpg')); return d }"
    )
    page.dispatch_event("#stage", "drop", {"dataTransfer": page.evaluate_handle(script, list(jpeg))})
    assert found(page) > 0
    expect(page.locator("#classes")).to_contain_text("feline")
    assert f'Vocabulary.load("{pets}")' in copied(page, "Python")


def test_refusals_are_shown(page, cat_file):
    page.set_input_files("#file", {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"words"})
    expect(page.locator("#status")).to_contain_text("cannot show notes.txt")
    search(page, cat_file, "cat")
    page.fill("#prompts", "x" * 400)
    expect(page.locator("#status")).to_contain_text("at most 300 characters")


def test_the_page_asks_for_the_token(page, searcher, cat_file):
    with serving(searcher, token="s3cret") as client:
        page.goto(str(client.base_url))
        for token, outcome in (("guess", "That token is wrong."), ("s3cret", "")):
            page.fill("#token", token)
            page.keyboard.press("Enter")
            expect(page.locator("#status")).to_have_text(outcome)
        assert search(page, cat_file, "cat") > 0
        assert "Bearer $OVDET_TOKEN" in copied(page, "curl")


def test_a_page_of_another_origin_is_refused(page, searcher, jpeg):
    script = (
        "([url, bytes]) => fetch(url, {method: 'POST', mode: 'no-cors', body: new Uint8Array(bytes)}).then(() => 0)"
    )
    with serving(searcher) as service, running(HTMLResponse("Another site")) as site:
        page.goto(str(site.base_url))
        page.evaluate(script, [f"{service.base_url}/detect", list(jpeg)])
        assert 'ovdet_requests_total{status="403"} 1.0' in service.get("/metrics").text


def test_the_openapi_page_works_without_other_hosts(page):
    page.click("text=API")
    page.get_by_text("/detect", exact=True).click()
    expect(page.get_by_text("The queue is full.")).to_be_visible()
