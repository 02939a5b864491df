"""The whole page. Its policy lets the browser fetch nothing, and run no script but ours."""

import base64
import hashlib
from collections.abc import Sequence
from importlib import resources

from dnnkit.profiler.reports.page import overview
from dnnkit.profiler.reports.page.markup import Markup, tag
from dnnkit.profiler.reports.page.method import method
from dnnkit.profiler.reports.page.ratios import ratios
from dnnkit.profiler.reports.page.results import Results
from dnnkit.profiler.reports.page.roofline import roofline
from dnnkit.profiler.reports.page.table import table
from dnnkit.profiler.reports.page.times import times
from dnnkit.profiler.rows import Row


def document(rows: Sequence[Row]) -> str:
    results, script = Results(rows), _asset("page.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{overview.title(results)} · dnnkit"),
        tag("link", rel="icon", href="data:,"),
        tag("style", _asset("page.css")),
        tag("script", script),
    )
    main = tag(
        "main",
        overview.header(results),
        tag("div.columns", overview.faults(results)),
        roofline(results),
        tag("div.columns", times(results), ratios(results)),
        table(results),
        method(results),
    )
    return f"<!doctype html>\n{tag('html', head, tag('body', main), lang='en')}\n"


def _asset(name: str) -> Markup:
    return Markup(resources.files(__package__).joinpath(name).read_text(encoding="utf-8"))
