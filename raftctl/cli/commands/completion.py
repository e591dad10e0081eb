"""`completion`: the script that lets a shell complete commands, options and names."""

import click
from click.shell_completion import get_completion_class

from raftctl.cli.support.invocation import Command, Invocation


@click.command(cls=Command)
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
def completion(_: Invocation, shell: str) -> None:
    """Print the script that makes a shell complete commands, options and names.

    \b
    In ~/.bashrc:  eval "$(raftctl completion bash)"
    In ~/.zshrc:   eval "$(raftctl completion zsh)"
    In fish:       raftctl completion fish > ~/.config/fish/completions/raftctl.fish
    """
    dialect = get_completion_class(shell)
    assert dialect is not None
    print(dialect(click.get_current_context().find_root().command, {}, "raftctl", "_RAFTCTL_COMPLETE").source())
