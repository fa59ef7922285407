"""`tempra generate`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from tempra.cli.groups import given, with_groups
from tempra.cli.options import option, switch


@dataclass(frozen=True)
class Writing:
    """How the text is made."""

    system: Annotated[str | None, option("TEXT", "A system message for the chat template.")] = None
    raw: Annotated[bool, switch("--raw", "Continue the prompt, with no chat template.")] = False
    max_new_tokens: Annotated[int | None, option("N", "Default: 256.", min=0)] = None
    temperature: Annotated[
        float | None,
        option("X", "Default: 0, the likeliest token; or 1 with --top-k or --top-p.", min=0),
    ] = None
    top_k: Annotated[int | None, option("N", "Draw from the N likeliest tokens.", min=1)] = None
    top_p: Annotated[
        float | None, option("X", "Draw from the fewest tokens of this probability.", min=0, max=1)
    ] = None
    seed: Annotated[int | None, option("N", "Makes the draws repeat.", min=0)] = None


@dataclass(frozen=True)
class Compiling:
    """Which file is built, and how."""

    file: Annotated[
        str | None, option("NAME", "The decoder's ONNX file, such as model_q4.onnx.", "--file")
    ] = None
    device: Annotated[
        str | None, option("DEVICE", "cpu, cuda or cuda:N. Default: a GPU if usable.", "--device")
    ] = None
    precision: Annotated[
        str | None, option("TYPE", "As for `tempra build`, such as fp16 or int4.", "--precision")
    ] = None
    threads: Annotated[int | None, option("N", "CPU threads. Default: all cores.", min=1)] = None


@with_groups
def generate(
    folder: Annotated[
        Path,
        typer.Argument(
            metavar="FOLDER",
            exists=True,
            file_okay=False,
            help="An export of optimum, transformers.js or onnxruntime-genai, with its tokenizer.",
        ),
    ],
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The text, or - to read it.")],
    *,
    writing: Writing,
    compiling: Compiling,
) -> None:
    """Stream a language model's answer to a prompt."""
    from tempra.cli.terminal import progress_bar, stream_text
    from tempra.generation.folder import ExportedFolder
    from tempra.tools.extras import require

    require("generate", "transformers", "jinja2")
    text = typer.get_text_stream("stdin").read() if prompt == "-" else prompt
    with progress_bar() as progress:
        model = ExportedFolder(folder, progress=progress, **given(compiling))
    stream_text(model.text(text, **given(writing)))
