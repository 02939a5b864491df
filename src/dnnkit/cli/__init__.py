"""The command line."""

import copy
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import typer

import dnnkit
from dnnkit.cli import cache, compare, info, models, profile, replay, replay_input, report, run, suites, tune
from dnnkit.cli.layer_commands import UsageError
from dnnkit.cli.running import BAD_INPUT, CHECK_FAILED
from dnnkit.profiler.reports.terminal import Terminal

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
app.add_typer(profile.app, name="profile")
app.add_typer(tune.app, name="tune")
app.add_typer(cache.app, name="cache")
app.command(context_settings=replay_input.CONTEXT)(replay.replay)
app.command()(run.run)
app.command()(report.report)
app.command()(compare.compare)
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
        context.fail("give a command: profile, replay, run, report, compare, tune, cache, suites or info; see --help")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments[:1] in (["profile"], ["tune"]) and models.names_a_model(arguments[1:]):
        arguments.insert(1, "model")
    elif arguments[:1] == ["tune"] and tune.takes_input(arguments[1:]):
        arguments.insert(1, "replay")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *where, **more: _complain(str(message), "yellow")
            return _command_for(arguments).main(arguments, prog_name="dnnkit", standalone_mode=False) or 0
    except UsageError as error:
        message, status = error.format_message(), BAD_INPUT
    except dnnkit.DeviceError as error:
        message, status = str(error), CHECK_FAILED
    except dnnkit.Error as error:
        message, status = str(error), BAD_INPUT
    except MemoryError as error:
        message, status = f"out of memory: {error}", BAD_INPUT
    _complain(message)
    return status


def _command_for(arguments: Sequence[str]) -> Any:
    """Building a group's subcommands takes a tenth of a second, so a command that is named is built alone."""
    needed = copy.copy(app)
    groups = [group for group in app.registered_groups if group.name in arguments[:1]]
    if groups or any(each.callback and each.callback.__name__ in arguments[:1] for each in app.registered_commands):
        needed.registered_groups = groups
    return typer.main.get_command(needed)


def _complain(message: str, style: str = "") -> None:
    Terminal(stderr=True).line(f"dnnkit: {' '.join(message.split())}", style)
