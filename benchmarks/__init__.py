"""Tempra's speed, memory and accuracy, beside its peers. `python -m benchmarks` lists the commands.

A folder offers commands through `COMMANDS` in its `__init__.py`, which maps each name to a module
of that folder and a summary. The module has `add_arguments(parser)` and `run(args)`, which returns
the exit status, and its docstring is the command's help.
"""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
