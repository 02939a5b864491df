"""The page in a real browser: Chromium or Chrome on the PATH, or the one that DNNKIT_BROWSER names."""

import os
import shutil
from dataclasses import replace

import pytest

from dnnkit.profiler.reports.page import write_page
from dnnkit.profiler.rows import PeerRow, Run
from tests.profiler.made_up import HOSTILE, mixed, timed, untimed

NAMES = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
BROWSER = os.environ.get("DNNKIT_BROWSER") or next(filter(None, map(shutil.which, NAMES)), None)
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
FEW = [
    timed("b10", 2e-3, ratio=2),
    untimed("declined", "unsupported", "fp8 is not supported"),
    timed("b9", 9e-4, ratio=0.5, source="calls.log:12"),
    untimed("wrong", "failed", "the error is over the limit"),
    timed("a", 1.5, ratio=1),
]

pytestmark = pytest.mark.skipif(BROWSER is None, reason="needs Chromium or Chrome")


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER, args=OFFLINE)


@pytest.fixture
def opened(browser, tmp_path):
    """Opens the page of some rows. It must ask for nothing else, and the browser must have no complaint."""
    path, pages, requests, complaints = tmp_path / "page.html", [], set(), []

    def open_page(rows, width=1280, **options):
        write_page(path, rows)
        pages.append(page := browser.new_page(viewport={"width": width, "height": 800}, offline=True, **options))
        page.on("request", lambda request: requests.add(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.goto(path.as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert (requests, complaints) == ({path.as_uri()}, [])


def names(page):
    return " ".join(page.locator("#results summary").all_text_contents())


def test_sorting_keeps_failures_first_and_empty_cells_last(opened):
    page = opened(FEW)
    orders = [names(page)]
    for heading in ("time", "time", "time", "layer"):
        page.get_by_role("button", name=heading, exact=True).press("Enter")
        orders.append(names(page))

    assert orders == [
        "wrong b10 declined b9 a",
        "wrong a b10 b9 declined",
        "wrong b9 b10 a declined",
        "wrong b10 declined b9 a",
        "wrong a b9 b10 declined",
    ]


def test_filters_search_the_details_too(opened):
    page = opened(FEW)

    page.fill("#filter", "LOG:12 direct")
    assert (names(page), page.inner_text("#shown")) == ("b9", "Showing 1 of 1 that match, out of 5.")
    page.select_option("#status", "unsupported")
    assert page.inner_text("#shown") == "No row matches."
    page.fill("#filter", "")
    assert names(page) == "declined"


def test_a_long_table_is_paged_and_a_picture_leads_to_any_row(opened):
    page = opened([*mixed(450), timed("longest", 100.0)])
    assert page.inner_text("#shown") == "Showing 200 of 451."

    page.click("#more")
    assert page.locator("#results tbody tr").count() == 400
    page.hover("#times [data-row]")
    assert page.inner_text("#tooltip b") == "longest"
    page.click("#times [data-row]")
    assert page.inner_text("tr.chosen code") == "dnnkit profile conv --input longest"


def test_a_point_at_its_ceiling_lies_on_the_roof(opened):
    page = opened([timed("peak", 5e-4), timed("slope", 2e-5, work=(10**6, 10**6)), timed("half", 1e-3)])

    on_roof = page.evaluate("""() => [0, 1, 2].map((row) => {
        const roof = document.querySelector(".roof");
        const box = document.querySelector(`circle[data-row="${row}"]`).getBoundingClientRect();
        const at = new DOMPoint(box.x + box.width / 2, box.y + box.height / 2);
        const { x, y } = at.matrixTransform(roof.getScreenCTM().inverse());
        const [start, ridge] = roof.points;
        return Math.abs(y - start.y - (ridge.y - start.y) * Math.min(x / ridge.x, 1)) < 0.2;
    })""")

    assert on_roof == [True, True, False]


def test_every_text_stays_text_and_fits_a_phone(opened):
    text = HOSTILE + "w" * 200
    texts = dict.fromkeys(("primitive", "algorithm", "variant", "shape", "source", "original", "compute_dtype"), text)
    run = Run(title=text, date=text, machine=text, versions={text: text}, settings={text: text}, notes=[text])
    peers = [PeerRow(peer=text, variant=text, status="passed", reason=text, seconds=1.0)]
    row = timed(text, ratio=2, peers=peers, run=run, **texts)
    page = opened([row, replace(row, status="failed", reason=text, seconds=None), *mixed(50)], width=360)

    page.click("#failed a")

    assert page.text_content("tr.chosen summary") == text.replace("\x1b", r"\x1b")
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_dark_page_without_scripts_is_whole(opened):
    page = opened(mixed(210), java_script_enabled=False, color_scheme="dark")

    assert page.locator("#results tbody tr:visible").count() == 210
    assert page.locator("circle").first.is_visible()
    assert not page.is_visible("#filter")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(16, 19, 24)"
