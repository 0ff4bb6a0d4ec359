"""Every example in the README, docs/ and spec/ does what its page says."""

import re

import pytest
from markdown_it import MarkdownIt
from pages import PAGES, ROOT, Runner, examples_in, matches

import mlgraph

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


@pytest.fixture
def runner(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLGRAPH_DEVICE", "reference")
    return Runner()


@each_page
@pytest.mark.filterwarnings("ignore:.*'on gpu' cannot be met")
def test_examples(page, runner, monkeypatch):
    if not page.is_relative_to(ROOT / "spec"):
        monkeypatch.setenv("MLGRAPH_DEVICE", "cpu")
    faults = []
    for example in examples_in(page.read_text(encoding="utf-8")):
        try:
            runner.check(example)
        except (Exception, pytest.fail.Exception) as error:
            faults.append(f"{page.relative_to(ROOT)}:{example.line}: {type(error).__name__}: {error}")
    if faults:
        pytest.fail("\n\n".join(faults), pytrace=False)


@each_page
def test_links_lead_somewhere(page):
    inline = [
        child for token in MarkdownIt().parse(page.read_text("utf-8")) for child in token.children or ()
    ]
    for target in (each.attrs.get("href") or each.attrs.get("src") for each in inline if each.attrs):
        path, _, anchor = target.partition("#")
        if "://" not in path:
            linked = page.parent / path if path else page
            assert linked.exists(), target
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


@pytest.mark.parametrize(
    "page",
    [
        "```mlg\ngraph main() { return 1 }\n```\n```output\n2\n```",
        "```mlg\ngraph f(x: f32[2]) { return y }\n```",
        "```mlg error\ngraph main() { return 1 }\n```",
        "```mlg error\ngraph main() { return y }\n```\n```output\n... 'z' is not defined ...\n```",
        "```python\nprint(0.5)\n```\n```output\n0.51\n```",
        "```pycon\n>>> 1 + 1\n3\n```",
        "```console\n$ false\n```",
        "```console\n$ echo a\nb\n```",
        "```mlir\nmlg_tensor.yield\n```",
        "```\nno language\n```",
    ],
)
def test_a_wrong_page_fails(page, runner):
    (example,) = examples_in(page)
    with pytest.raises((AssertionError, mlgraph.Error, pytest.fail.Exception)):
        runner.check(example)


def test_matching():
    assert matches("a ... [1.  2.5]", "a b\nc [1.0001 2.5 ]")
    assert matches("step 1...", "step 1 of 3")
    assert not matches("[1 2]", "[1 2 3]")
    assert not matches("-1.5", "1.5")
    assert not matches("a ... b", "a c")
