"""Runs many Polygraphy commands, one on each line of its input, in one process."""

import shlex
import sys

from polygraphy.tools._main import main

for line in sys.stdin.read().splitlines():
    sys.stdout.write(f"\n@@@ {line}\n")
    sys.stdout.flush()
    if status := main(shlex.split(line)):
        sys.exit(f"status {status}: {line}")
