"""The `instep` command."""

from instep._cli.arguments import main

__all__ = ["main"]
