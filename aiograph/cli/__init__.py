"""The `aiograph` command. Each of its commands is a function under `_commands`."""

from __future__ import annotations

import io
import os
import re
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from aiograph._lazy import import_extra
from aiograph.cli._exits import KEY_VARIABLE, CommandError, Exit, need_extra
from aiograph.errors import StorageError, ThreadBusyError

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the command line, and exit with its code."""
    try:
        code = _run(sys.argv[1:] if arguments is None else arguments)
        sys.stdout.flush()
        sys.exit(code)
    except BrokenPipeError:  # Its reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(Exit.FAILED)
    except (CommandError, StorageError, ThreadBusyError) as error:
        from aiograph.cli._printing import tell

        tell(f"aiograph: {error}")
        if isinstance(error, StorageError) and re.search(r"The data [\w ]+ (en|de)crypted", str(error)):
            tell(
                "A command with a graph uses the cipher of that graph's saver. One without uses the key in "
                f"{KEY_VARIABLE}, in hexadecimal, or none if that is unset."
            )
        sys.exit(error.code if isinstance(error, CommandError) else Exit.FAILED)
    except KeyboardInterrupt:
        sys.exit(Exit.INTERRUPTED)


def _run(arguments: Sequence[str]) -> int:
    with need_extra():
        import_extra("cyclopts", "server" if arguments[:1] in (["serve"], ["inspect"]) else "cli")
    from cyclopts import App, CycloptsError, Parameter

    from aiograph.cli._commands import COMMANDS

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    app = App(
        name="aiograph",
        help="Run, serve and look into stateful graphs.",
        version=lambda: version("aiograph"),
        default_parameter=Parameter(negative=()),
    )
    for name, function in COMMANDS.items():
        app.command(function, name=name)
    try:
        command, bound, _ = app.parse_args(arguments, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        raise CommandError(f"{error} See --help.") from None
    return command(*bound.args, **bound.kwargs) or Exit.OK
