"""Write docs/reference.md from the docstrings: python -m tests.manual.reference"""

import importlib
import inspect
import re
import textwrap

from tests.manual.public import MODULES, ROOT, members, parameters

PAGE = ROOT / "docs/reference.md"
WIDTH = 120
HEADING = """\
# Reference

`make reference` writes this page from the docstrings. [interface.md](interface.md) has the rules that all primitives
share, among them `algorithm`, `out` and `blend`. `dnnkit --help` lists the commands and their options."""


def page():
    parts = [HEADING]
    for module in MODULES:
        parts += [f"## `{module}`", importlib.import_module(module).__doc__]
        if module == "dnnkit.torch.functional":
            parts += ["Each takes the arguments of its namesake, but for `out` and `blend`.", table(module)]
        else:
            prefix = "dk." * (module == "dnnkit")
            parts += [part for name, member in members(module) for part in entry(prefix + name, member)]
    return "\n\n".join(parts) + "\n"


def entry(name, member):
    yield f"### `{name}`"
    if own := parameters(member):
        call = f"{name}{inspect.Signature(own)}"
        yield f"```text\n{textwrap.fill(call, WIDTH, subsequent_indent='    ')}\n```"
    yield from map(markdown, paragraphs(member))


def table(module):
    rows = [f"| `{name}` | {escaped(' '.join(member.__doc__.split()))} |" for name, member in members(module)]
    return "\n".join(["| Function | Is |", "|---|---|", *rows])


def paragraphs(member):
    return inspect.cleandoc(member.__doc__).split("\n\n")


def markdown(paragraph):
    """Lines of the form `names: text` become a list."""
    return re.sub(r"(?m)^(\w+(?:, \w+)*): ", lambda found: f"- {ticked(found[1])}: ", escaped(paragraph))


def ticked(names):
    return ", ".join(f"`{name}`" for name in names.split(", "))


def escaped(text):
    return re.sub(r"(`[^`]*`)|\*", lambda found: found[1] or r"\*", text)


if __name__ == "__main__":
    PAGE.write_text(page())
