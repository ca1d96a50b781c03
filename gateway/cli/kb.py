"""`toolway kb`."""

import typer

app = typer.Typer(help="The knowledge base.", no_args_is_help=True)
