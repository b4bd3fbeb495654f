"""Finds the commands, and turns our errors into one line and an exit status."""

import importlib
import io
import os
import pkgutil
import signal
import sys

import typer

import prism.cli
from prism.errors import InputError, PrismError, printable


def build_app(wanted: str | None = None) -> typer.Typer:
    """The application; with only the `wanted` command if there is one of that name."""
    app = typer.Typer(
        help="Exact, reproducible allreduce over the PRISM v2.0 protocol.",
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        add_completion=False,
        no_args_is_help=True,
        context_settings={"help_option_names": ["-h", "--help"]},
        callback=lambda: None,
    )
    modules = [module.name for module in pkgutil.iter_modules(prism.cli.__path__)]
    names = [name for name in modules if name != "main" and not name.startswith("_")]
    for name in [wanted] if wanted in names else names:
        command: typer.Typer = importlib.import_module(f"prism.cli.{name}").app
        # A module with several commands is a group, such as `prism fabric check`.
        app.add_typer(command, name=name if len(command.registered_commands) > 1 else None)
    return app


def main() -> None:
    # We never call BLAS, and its thread pool costs every process start-up time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # A name from a file may have letters that the locale lacks. Standard error does this already.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Unwind as on Ctrl-C, so that scratch files and processes are removed.
    for each in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(each) != signal.SIG_IGN:  # as under nohup
            signal.signal(each, lambda number, _: sys.exit(128 + number))
    try:
        build_app(sys.argv[1] if len(sys.argv) > 1 else None)(prog_name="prism")
    except PrismError as error:
        _fail(str(error), error.exit_status)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        _fail(f"{place}{error.strerror or error}", InputError.exit_status)


def _fail(message: str, status: int) -> None:
    print(*map(printable, f"prism: {message}".split("\n")), sep="\n", file=sys.stderr)
    sys.exit(status)
