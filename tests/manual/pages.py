"""The manual's pages, and the examples on them."""

import re

from tests.manual.public import ROOT

PAGES = {
    str(path.relative_to(ROOT)): path.read_text() for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}
FENCE = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")


def blocks(text, language):
    """Each with the number of lines above it. Shell commands have no language."""
    return [(text.count("\n", 0, each.start(2)), each[2]) for each in FENCE.finditer(text) if each[1] == language]


def command_lines(text):
    """Those that run dnnkit."""
    lines = (line for _, block in blocks(text, "") for line in block.splitlines())
    return [line for line in lines if re.search(r"(^|\| |=\S+ )dnnkit ", line)]


def anchors(text):
    headings = re.findall(r"(?m)^#+ (.*)", FENCE.sub("", text))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
