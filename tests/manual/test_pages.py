"""The manual's links lead somewhere, and its names exist."""

import json
import os
import re
from xml.etree import ElementTree

import pytest

import dnnkit as dk
from tests.gpu.subprocesses import run_module
from tests.manual.pages import FENCE, PAGES, anchors
from tests.manual.public import ROOT
from tests.profiler.test_saved import FORMAT_1


def links(page):
    """Each as a path from the root, and an anchor."""
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCE.sub("", PAGES[page])):
        yield os.path.normpath(os.path.join(os.path.dirname(page), target)) if target else page, anchor


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_and_names_exist(page):
    for path, anchor in links(page):
        assert (ROOT / path).exists()
        assert not anchor or anchor in anchors(PAGES[path]), path
    assert set(re.findall(r"\bdk\.(\w+)", PAGES[page])) <= set(dk.__all__)


def test_the_readme_lists_every_page():
    assert PAGES.keys() - {path for path, _ in links("README.md")} == {"README.md"}


def test_the_readmes_plot_can_be_drawn_again():
    rows = [json.loads(line) for line in FORMAT_1.read_text().splitlines()]
    raced = [row for row in rows if row["best"] and row["ratio"] and row["gflops"]]

    drawing = ElementTree.fromstring(run_module("benchmarks.plot", str(FORMAT_1)))

    ours, theirs = (drawing.findall("{*}rect")[2 + side :: 2] for side in (0, 1))  # after the legend's
    drawn = [float(a.get("height")) / float(b.get("height")) for a, b in zip(ours, theirs, strict=True)]
    assert raced and sorted(drawn) == pytest.approx(sorted(row["ratio"] for row in raced), rel=0.02)
