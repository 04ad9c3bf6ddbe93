"""The `tensorlift` command. Each module parses its arguments, makes one call and prints."""

from __future__ import annotations

from importlib import metadata
from typing import Annotated

import typer

from tensorlift._cli import checkpoint
from tensorlift._cli.bench import bench
from tensorlift._cli.convert import convert
from tensorlift._cli.flags import WithRay
from tensorlift._cli.plan import plan
from tensorlift._cli.predict import predict
from tensorlift._cli.verify import verify

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (plan, convert, verify):
    app.command()(_command)
app.command(cls=WithRay)(predict)
app.command()(bench)
app.add_typer(checkpoint.app)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tensorlift {metadata.version('tensorlift')}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_print_version)
    ] = False,
) -> None:
    """Convert a TensorFlow SavedModel into a faster one that gives the same answers."""


def main() -> None:
    app(prog_name="tensorlift")
