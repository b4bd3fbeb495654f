"""`prism dissector`: the Wireshark plug-in."""

from pathlib import Path
from typing import Annotated

import typer

from prism.capture import dissector

app = typer.Typer(help="Install or find the Wireshark plug-in.", no_args_is_help=True)


@app.command()
def install(
    plugins: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The Lua plug-in folder. [default: the personal one]"),
    ] = None,
    configuration: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The configuration folder. [default: the personal one]"),
    ] = None,
) -> None:
    """Install the plug-in and its colouring profile for Wireshark and tshark."""
    plugin, profile = dissector.install(plugins, configuration)
    print(f"Plug-in: {plugin}\nProfile: {profile}")
    print(f"For the colours, start Wireshark with: wireshark -C {dissector.PROFILE}")


@app.command()
def path() -> None:
    """Print the plug-in's path, as for: tshark -X lua_script:PATH"""
    typer.echo(bytes(dissector.PLUGIN))  # as the file system has it, whatever the locale
