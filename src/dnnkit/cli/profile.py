"""`dnnkit profile`."""

from dnnkit.cli.layer_commands import layer_app
from dnnkit.cli.running import run

app = layer_app("profile", "Verify and time a primitive, or every layer of a suite.", run)
