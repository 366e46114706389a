"""`trainshed completion`."""

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

_SHELLS = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}


@click.command()
@click.argument("shell", type=click.Choice(list(_SHELLS)))
def completion(shell: str) -> None:
    """Print the script with which a shell completes commands, options and paths.

    \b
    In ~/.bashrc:                   eval "$(trainshed completion bash)"
    In ~/.zshrc:                    eval "$(trainshed completion zsh)"
    In ~/.config/fish/config.fish:  trainshed completion fish | source
    """
    commands = click.get_current_context().find_root().command
    click.echo(_SHELLS[shell](commands, {}, "trainshed", "_TRAINSHED_COMPLETE").source())
