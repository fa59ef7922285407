"""Tempra's benchmarks. Each prints Markdown, and fails if an output is wrong.

pip install -e '.[bench,cuda]' && pip install --no-deps openvino
"""

import argparse
import pkgutil
import sys
from collections.abc import Iterator
from importlib import import_module

import benchmarks


def commands() -> Iterator[tuple[str, str, str]]:
    """The name, module and summary of each command."""
    for folder in pkgutil.iter_modules(benchmarks.__path__, "benchmarks."):
        if folder.ispkg:
            offered = getattr(import_module(folder.name), "COMMANDS", {})
            for name, (module, summary) in offered.items():
                yield name, f"{folder.name}.{module}", summary


def main() -> int | None:
    layout = {"formatter_class": argparse.RawDescriptionHelpFormatter}
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, **layout)
    parser.set_defaults(run=lambda _: parser.print_help())
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, module, summary in commands():
        subparser = subparsers.add_parser(name, help=summary, **layout)
        if sys.argv[1:2] == [name]:  # The others may need packages that are not installed.
            command = import_module(module)
            subparser.description = command.__doc__
            subparser.set_defaults(run=command.run)
            command.add_arguments(subparser)
    args = parser.parse_args()
    return vars(args).pop("run")(args)


if __name__ == "__main__":
    sys.exit(main())
