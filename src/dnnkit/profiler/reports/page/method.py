"""The machine, the versions and the method behind the figures."""

from collections import Counter
from collections.abc import Iterator

from dnnkit.profiler.reports import spelling
from dnnkit.profiler.reports.page.markup import Content, Markup, facts, section, tag
from dnnkit.profiler.reports.page.results import Results
from dnnkit.profiler.rows import Row, Run
from dnnkit.profiler.summary import STEADY, steadiness

VERIFYING = (
    "Each result is compared with a plain NumPy reference on seeded inputs, at samples if it is large."
    " One that is wrong is not timed."
)
TIMING = (
    "dnnkit is called through a plan, into an output that exists. The algorithms and the peers take turns,"
    " in an order that rotates, and each time is the median of its calls. On a GPU it is device time."
)
CEILINGS = (
    "They are measured in the same run, by multiply-adds and by a copy. On a CPU the copy is as large as the layer's"
    " arrays unless caches are cold, so each layer has its own roof, and the plot shows their range."
)
PEERS = "Each is verified too, and its fastest right configuration stands for it."


def method(results: Results) -> Markup | None:
    if not results.rows:
        return None
    setups = [
        tag("div", tag("h3", results.setup(rows[0])) if len(results.setups) > 1 else None, facts(_setup(rows)))
        for rows in results.setups
    ]
    steps = [
        ("Verifying", VERIFYING if any(row.status in ("passed", "failed") for row in results.rows) else None),
        ("Timing", TIMING if results.timed else "Nothing was timed, so there is nothing to plot."),
        ("Ceilings", CEILINGS if results.timed else None),
        ("Peers", PEERS if any(row.peers for row in results.rows) else "None was run; --against names them."),
    ]
    return section("Machine and method", None, tag("div.columns", setups, facts(steps)), id="method")


def _setup(rows: list[Row]) -> Iterator[tuple[str, Content]]:
    """Rows from before there were versions have no run, only their threads, instruction set and caches."""
    run = rows[0].run or Run(algorithms="")
    dates = sorted({row.run.date.replace("T", " ").replace("+00:00", " UTC") for row in rows if row.run})
    yield "Machine", run.machine if rows[0].run else "not recorded in these rows"
    yield "System", run.system
    yield "Date", " to ".join(dict.fromkeys(dates[:1] + dates[-1:]))
    yield "Versions", ", ".join(map(" ".join, run.versions.items()))
    yield "Threads", spelling.few([str(row.threads) for row in rows if row.threads])
    yield "Caches", spelling.few(["cold" if row.cold else "warm" for row in rows if row.seconds])
    yield "Algorithms", run.algorithms
    settings = [f"{name}={value}" for name, value in run.settings.items()]
    yield "Settings", ", ".join(dict.fromkeys(settings + [f"max_isa={row.max_isa}" for row in rows if row.max_isa]))
    for note in run.notes:
        yield "Note", note
    yield "Noise", _noise(rows)
    discarded = Counter(peer.peer for row in rows if row.best for peer in row.peers if peer.status == "failed")
    yield "Discarded", ", ".join(f"{spelling.counted(n, 'wrong result')} of {peer}" for peer, n in discarded.items())


def _noise(rows: list[Row]) -> str | None:
    lowest = steadiness(rows)
    return f"The peak fell to {lowest:.0%} of its best: other work was sharing the cores." if lowest < STEADY else None
