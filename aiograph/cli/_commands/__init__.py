"""The commands, by name."""

from collections.abc import Callable

from aiograph.cli._commands import looking, running, serving, upkeep

COMMANDS: dict[str, Callable[..., int | None]] = {
    command.__name__.rstrip("_"): command
    for commands in (
        (running.run, running.resume, running.batch),
        (looking.threads, looking.history, looking.show, looking.diff, looking.draw),
        (upkeep.edit, upkeep.check, upkeep.prune, upkeep.import_, upkeep.copy),
        (serving.serve, serving.worker, serving.inspect),
    )
    for command in commands
}
