"""The `tensoryard` command."""

from importlib import import_module
from typing import NamedTuple

import click

from tensoryard import __version__
from tensoryard.cli._terminal import Commands

__all__ = ["main"]


class _Entry(NamedTuple):
    module: str  # It has a command of the entry's name.
    summary: str


_COMMANDS = {
    "pack": _Entry("_pack", "Pack a dataset into a table."),
    "info": _Entry("_inspect", "Describe a table, a checkpoint or a folder of checkpoints."),
    "verify": _Entry("_inspect", "Read every byte, and name each damaged file."),
    "clean": _Entry("_inspect", "Delete what killed writers and overwritten tables left behind."),
    "show": _Entry("_show", "Draw some of a table's images on one sheet."),
    "bench": _Entry("_bench", "Measure the loader's speed on a table."),
    "export": _Entry("_checkpoints", "Write a checkpoint or a table in a format that other tools open."),
}


class _LazyCommands(Commands):
    """Imports only the command that runs, so that the help need not wait for torch."""

    def list_commands(self, context: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        if name not in _COMMANDS:
            return None
        return getattr(import_module(f"{__name__}.{_COMMANDS[name].module}"), name)

    def format_commands(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, entry.summary) for name, entry in _COMMANDS.items()])


@click.group(
    cls=_LazyCommands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True}
)
@click.version_option(__version__)
def main() -> None:
    """Pack, inspect and check tensoryard tables and checkpoints."""
