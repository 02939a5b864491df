"""Building HTML. A plain string is always text: only what `tag` made is taken as markup."""

from collections.abc import Iterable
from html import escape

from dnnkit.profiler.reports.terminal import printable


class Markup(str):
    """Safe to put in a page as it is."""


Content = str | None | Iterable["Content"]
VOID_TAGS = ("meta", "link", "input")


def tag(name: str, /, *content: Content, **attributes: object) -> Markup:
    """`name` may carry classes, as in "td.number". In an attribute's name `_` stands for `-`; None leaves it out."""
    name, _, classes = name.partition(".")
    opening = f'{name} class="{classes.replace(".", " ").strip()}"' if classes else name
    for key, value in attributes.items():
        if value is not None:
            opening += f' {key.replace("_", "-")}="{escape(printable(str(value)))}"'
    return Markup(f"<{opening}>" if name in VOID_TAGS else f"<{opening}>{_joined(content)}</{name}>")


def section(title: str, explanation: str | None, *content: Content, id: str) -> Markup:
    return tag("section", tag("h2", title), explanation and tag("p.explanation", explanation), content, id=id)


def facts(pairs: Iterable[tuple[str, Content]]) -> Markup:
    """Labelled values, but for the empty ones."""
    return tag("dl", ((tag("dt", label), tag("dd", value)) for label, value in pairs if value))


def percent(share: float) -> str:
    """As a length or a position."""
    return f"{share:.2%}"


def _joined(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else escape(printable(content), quote=False)
    return "".join(map(_joined, content or ()))
