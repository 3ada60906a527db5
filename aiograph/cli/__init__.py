"""The `aiograph` command. Each command is a function in the module of its name under `_commands`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from typing import NoReturn

from aiograph._lazy import import_extra
from aiograph.cli._exits import CommandError, Exit, need_extra
from aiograph.errors import StorageError

__all__ = ["main"]

_COMMANDS = ("serve",)
"""Their modules are all imported for `--help`, so each puts off its heavy imports until it runs."""


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the command line, and exit with its code."""
    try:
        sys.exit(_run(sys.argv[1:] if arguments is None else arguments))
    except (CommandError, StorageError) as error:
        print(f"aiograph: {error}", file=sys.stderr)
        sys.exit(error.code if isinstance(error, CommandError) else Exit.FAILED)
    except KeyboardInterrupt:
        sys.exit(Exit.INTERRUPTED)


def _run(arguments: Sequence[str]) -> int:
    with need_extra():
        import_extra("cyclopts", "server" if arguments[:1] == ["serve"] else "cli")
    from cyclopts import App, CycloptsError, Parameter

    app = App(
        name="aiograph",
        help="Run, serve and look into stateful graphs.",
        version=lambda: version("aiograph"),
        default_parameter=Parameter(negative=()),
    )
    for name in _COMMANDS:
        app.command(getattr(import_module(f"aiograph.cli._commands.{name}"), name), name=name.rstrip("_"))
    try:
        command, bound, _ = app.parse_args(arguments, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        raise CommandError(f"{error} See --help.") from None
    return command(*bound.args, **bound.kwargs) or Exit.OK
