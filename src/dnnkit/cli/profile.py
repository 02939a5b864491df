"""`dnnkit profile`: a subcommand for each primitive and for each suite."""

import typer

from dnnkit.cli import primitive_commands, suite_commands
from dnnkit.cli.running import profiling_command

app = typer.Typer()


@app.callback(invoke_without_command=True)
def profile(context: typer.Context) -> None:
    """Verify and time a primitive, or every layer of a suite."""
    if context.invoked_subcommand is None:
        names = ", ".join(str(command.name) for command in app.registered_commands)
        context.fail(f"profile needs a primitive or a suite: {names}")


for _make_layers in primitive_commands.COMMANDS:
    app.command(_make_layers.__name__, rich_help_panel="Primitives")(profiling_command(_make_layers))
for _name, (_description, _make_layers) in suite_commands.COMMANDS.items():
    app.command(_name, help=f"{_description}.", rich_help_panel="Suites")(profiling_command(_make_layers))
