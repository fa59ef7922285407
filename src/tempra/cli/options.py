"""Options that mean the same in every command.

Each defaults to None: the library keeps the real defaults, and a command can tell what was given.
"""

from pathlib import Path
from typing import Annotated

import typer

Device = Annotated[
    str | None,
    typer.Option(
        "--device",
        metavar="DEVICE",
        help="cpu, cuda or cuda:N. A build's default is a GPU if one is usable.",
    ),
]
Threads = Annotated[
    int | None,
    typer.Option("--threads", metavar="N", min=1, help="CPU threads. Default: one for each core."),
]
Precision = Annotated[
    str | None,
    typer.Option("--precision", metavar="PRECISION", help="fp32 (the default) or fp16."),
]
Profiles = Annotated[
    list[str] | None,
    typer.Option(
        "--profile",
        metavar="NAME=MIN:OPT:MAX,...",
        help="The sizes that free dimensions may take, and the one to tune for, as in "
        "batch=1:8:64,sequence=1:128:512. One number fixes a size. Repeat for several profiles. "
        "Default: any size runs.",
    ),
]
OptimizationLevel = Annotated[
    int | None,
    typer.Option(
        "--optimization-level",
        metavar="N",
        min=0,
        help="How hard to search for fast kernels; 0 times nothing. Default: 3.",
    ),
]
TimingCache = Annotated[
    Path | None,
    typer.Option(
        "--timing-cache",
        metavar="FILE",
        dir_okay=False,
        help="Keep kernel timings in this file, to shorten later builds.",
    ),
]
Target = Annotated[
    str | None,
    typer.Option(
        "--target",
        metavar="TARGET",
        help="The processor to compile for, such as sm_90 or avx2. Default: this machine's.",
    ),
]
