import html
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from commands import succeeds

import mlgraph

CFR = Path(__file__).parents[2] / "benchmarks" / "cfr.mlg"
MARKUP = '</script></code><img src=x onerror="document.title=1"> &amp; $style'
PROGRAM = f'''# {MARKUP}
kernel twice(x: f32[N]) -> (y: f32[N]) {{
    c """for (long long i = 0; i < N; i++) y[i] = 2 * x[i]; /* </pre><b id=loose> */"""
}}
graph layer(x) {{
    return tanh(x + flip(x))
}}
graph main(x: f32[100000]) {{
    for i in range(7) {{
        x = layer(x)
    }}
    return exp(twice(x + 1))
}}
graph written_out(x: f32[9]) {{
    unroll for i in range(50) {{ x = layer(x) }}
    while x[0] < 3 {{ if x[1] > 0 {{ x = x + flip(x) }} }}
    return x
}}
'''


@pytest.fixture(scope="module")
def model():
    return mlgraph.loads(PROGRAM, "gpu", disable=["mlg-inline", "mlg-sink-loops"])


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    with api.sync_playwright() as playwright:
        try:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        except api.Error:
            pytest.skip("Chromium is not installed")
        yield browser
        browser.close()


@pytest.fixture
def visit(browser):
    pages, faults = [], []

    def visit(text, **options):
        pages.append(page := browser.new_page(**options))
        for event in ("pageerror", "console", "request"):
            page.on(event, faults.append)
        page.set_content(text)
        return page

    yield visit
    for page in pages:
        page.close()
    assert faults == []


def pictures(page):
    return [ElementTree.fromstring(each) for each in re.findall("<svg.*?</svg>", page, re.DOTALL)]


def test_the_picture_has_devices_loops_and_calls(model):
    report = model.main.explain()
    graph, *charts = pictures(report.to_html())
    kernels = report.to_dict()["kernels"]
    drawn = {each.findtext("text"): each.get("class") for each in graph.iterfind(".//*[@data-kernel]")}
    assert drawn == {each["name"]: f"node {each['device']}" for each in kernels}
    assert len(graph.findall(".//*[@class='node transfer']")) == 2
    loop = graph.find(".//*[@class='box loop']")
    assert loop.findtext("text") == "loop x7, line 9"
    assert loop.find(".//*[@class='box call']").findtext("text") == "call layer, line 10"
    assert any("400 kB at offset 0" in each.text for chart in charts for each in chart.iter("title"))


def test_repeats_are_drawn_once(model):
    graph = pictures(model.written_out.explain().to_html())[0]
    titles = [each.findtext("text") for each in graph.iter("g") if each.get("class", "").startswith("box")]
    assert any(re.fullmatch(r"written out (49|50) times", each) for each in titles)
    assert {"while, line 16", "if, line 16"} <= set(titles)
    assert len(titles) < 10


def test_the_page_is_whole_and_escaped(model):
    report = model.main.explain()
    page = report.to_html()
    assert html.escape(MARKUP) in page
    assert not re.search(r"<img|<b id|<link|https?:|url\(", page)
    assert html.escape(page) in report._repr_html_()


def test_a_click_shows_the_kernels_of_a_line(model, visit):
    page = visit(model.main.explain().to_html())
    assert page.locator(".line code").all_text_contents() == PROGRAM.splitlines()
    assert page.locator(".kernel:visible, img, #loose").count() == 0
    page.click('[data-line="0:6"]')
    (code,) = page.locator(".kernel:visible pre").all_text_contents()
    assert code.count("__global__") == 1
    assert "tanh" in code
    assert page.locator(".node.chosen.gpu").count() == 1
    page.click(".node.cpu")
    assert "y[i] = 2 * x[i]; /* </pre>" in page.locator(".kernel:visible pre").inner_text()
    assert page.locator(".line.chosen .number").all_text_contents() == ["12"]


def test_cfr_in_light_and_dark(tmp_path, visit):
    succeeds(f"explain {CFR} step --device cpu --html {tmp_path / 'cfr.html'}")
    brightness = {}
    for scheme, width in (("light", 1300), ("dark", 400)):
        page = visit(
            (tmp_path / "cfr.html").read_text("utf-8"),
            color_scheme=scheme,
            viewport={"width": width, "height": 800},
        )
        page.locator(".node").last.click()
        assert page.locator(".kernel:visible pre").inner_text()
        assert page.evaluate("document.getElementById('source').scrollTop") > 0
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        colours = page.evaluate(
            "(({color, backgroundColor}) => [color, backgroundColor])(getComputedStyle(document.body))"
        )
        text, background = (sum(map(int, re.findall(r"\d+", each))) for each in colours)
        brightness[scheme] = background - text
    assert brightness["light"] > 500 and brightness["dark"] < -500
