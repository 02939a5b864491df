"""The command line."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer

import dnnkit
from dnnkit.cli import info, profile, suites
from dnnkit.profiler.reports.terminal import Terminal

CHECK_FAILED, BAD_INPUT = 1, 2

# Click's UsageError. Newer versions of Typer have their own copy of Click, and neither kind exports it.
UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
app.add_typer(profile.app, name="profile")
app.command()(suites.suites)
app.command()(info.info)


@app.callback(invoke_without_command=True)
def dnnkit_command(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Verify and time dnnkit's kernels."""
    if version:
        print(f"dnnkit {dnnkit.__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        context.fail("give a command: profile, suites or info; --help describes them")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    try:
        return typer.main.get_command(app).main(arguments, prog_name="dnnkit", standalone_mode=False) or 0
    except UsageError as error:
        message, status = error.format_message(), BAD_INPUT
    except dnnkit.DeviceError as error:
        message, status = str(error), CHECK_FAILED
    except dnnkit.Error as error:
        message, status = str(error), BAD_INPUT
    except MemoryError as error:
        message, status = f"out of memory: {error}", BAD_INPUT
    Terminal(stderr=True).line(f"dnnkit: {' '.join(message.split())}")
    return status
