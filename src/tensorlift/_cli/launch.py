"""`tensorlift launch`."""

from __future__ import annotations

import os
from typing import Annotated, Any

from typer import Argument, Exit, Option

from tensorlift._cli import flags, output
from tensorlift._report.runtime import show_launch


class PARSER(flags.WithRay):
    """Everything after the script is the script's, even a flag that is also ours."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        valued = {
            name
            for option in self.params
            if option.param_type_name == "option" and not getattr(option, "is_flag", False)
            for name in option.opts
        }
        end = 0
        while end < len(args) and args[end].startswith("-") and args[end] != "--":
            bare = args[end] == "--ray" and not flags.RAY_ADDRESS.fullmatch(
                "".join(args[end + 1 :][:1])
            )
            end += 2 if args[end] in valued and not bare else 1
        theirs = args[end + (args[end : end + 1] == ["--"]) :]
        rest = super().parse_args(ctx, [*args[:end], *(["--", theirs[0]] if theirs else [])])
        ctx.params["arguments"] = theirs[1:]
        return rest


def launch(
    script: Annotated[
        str, Argument(metavar="SCRIPT", help="A Python file that calls tensorlift.setup().")
    ],
    arguments: Annotated[
        list[str] | None, Argument(metavar="ARGS", help="Handed to it unchanged.")
    ] = None,
    workers: Annotated[int, Option(min=1, help="How many processes train together.")] = 1,
    max_restarts: Annotated[int, Option(min=0, help="Start all again when one fails.")] = 0,
    ray: flags.Ray = None,
    log_dir: Annotated[
        str | None, Option(metavar="DIR", help="Also add each rank's output to a file there.")
    ] = None,
    grace: Annotated[float, Option(min=0, help="Seconds from SIGTERM to SIGKILL.")] = 10,
    as_json: flags.Json = False,
    debug: flags.Debug = False,
) -> None:
    """Run a training script on several workers. Exits with 1 if one fails."""
    from tensorlift.runtime import _launch

    with open(os.dup(2 if as_json else 1), "wb", buffering=0) as stdout:
        ended = output.run(
            lambda progress: _launch.launch(
                script,
                arguments or (),
                workers=workers,
                max_restarts=max_restarts,
                ray=ray,
                log_dir=log_dir,
                grace=grace,
                stdout=stdout,
                progress=progress,
            ),
            show_launch,
            as_json=as_json,
            debug=debug,
            spinner=False,
        )
    if not ended.passed:
        raise Exit(output.CHECK_FAILED)
