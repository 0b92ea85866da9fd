"""The `tensoryard` command."""

import click

from tensoryard import __version__
from tensoryard.cli import _bench, _checkpoints, _inspect, _pack, _show
from tensoryard.cli._terminal import Commands

__all__ = ["main"]


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(__version__)
def main() -> None:
    """Pack, inspect and check tensoryard tables and checkpoints."""


for _command in (_pack.pack, _inspect.info, _inspect.verify, _inspect.clean, _show.show, _bench.bench):
    main.add_command(_command)
for _command in _checkpoints.COMMANDS:
    main.add_command(_command)
