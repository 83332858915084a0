"""The HTML report, in a real browser."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from tests.support import counter_run, legacy_run

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")
WITH_VIDEO = {"no_video": False, "video_size": "32x32", "episodes": 3}


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def visit(browser):
    """Opens a page, and fails the test if it raises an error or asks for anything remote."""
    context, faults = browser.new_context(offline=True), []

    def open_page(path):
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda r: r.url.startswith(("file:", "data:")) or faults.append(r.url))
        page.goto(Path(path).absolute().as_uri())
        return page

    yield open_page
    context.close()
    assert not faults


def wait_for_playback(page, videos):
    page.wait_for_function(
        "[...document.querySelectorAll('video')].filter(v => v.currentTime > 0.4).length"
        f" == {videos}"
    )
    return page.evaluate("[...document.querySelectorAll('video')].map(v => v.currentTime)")


def test_charts_grid_and_videos_work_after_a_move(cli, visit):
    (
        counter_run([0], max_steps=60, **WITH_VIDEO),
        counter_run([0, 1], name="step2", max_steps=60, **WITH_VIDEO),
    )
    assert cli("compare", "runs/x", "--html", "runs/both.html").code == 0
    page = visit(Path(shutil.move("runs", "déplacé #1")) / "both.html")

    assert page.locator(".chart .main-svg >> nth=0").is_visible()
    assert page.locator(".js-plotly-plot").count() == 6
    success = page.evaluate("document.querySelector('.chart').data[0]")
    assert (success["x"], success["y"]) == ([1, 2], pytest.approx([1 / 3, 2 / 3]))
    assert page.locator("#grid tbody th").all_inner_texts() == ["seed 2", "seed 1", "seed 0"]

    page.click("#grid >> text=seed 1")
    first, second = wait_for_playback(page, videos=2)
    assert abs(first - second) < 0.35
    assert all("ep01" in video.get_attribute("src") for video in page.locator("video").all())
    assert page.locator("#players figcaption").all_inner_texts() == [
        "step1 · failure",
        "step2 · success at step 2",
    ]


def test_an_archives_report_carries_its_videos(cli, visit):
    assert cli("archive", counter_run([0], **WITH_VIDEO).path, "-o", "a.zip", "--remove").code == 0
    assert cli("report", "a.zip").code == 0
    page = visit("a.html")
    page.click("#play")
    assert wait_for_playback(page, videos=1)


def test_markup_in_a_label_or_an_error_stays_text(cli, visit):
    label = "<img src=x onerror=window.hit=1><b>"
    run = counter_run([], episodes=1, env_kwargs={"crash_seeds": [9]})
    record = run.path / "ep00/episode.json"
    error = '"error": "</script><script>window.hit=1</script>"'
    record.write_text(record.read_text().replace('"error": null', error).replace('"ok"', '"error"'))
    assert cli("compare", run.path, legacy_run(label, [1, 2]), "--html", "r.html").code == 0
    page = visit("r.html")
    assert page.locator(".score h3").all_inner_texts() == ["step1", label]
    assert label in page.locator(".legendtext").all_text_contents()
    assert "<script>window.hit=1" in page.inner_text("#players")
    assert page.evaluate("window.hit") is None
