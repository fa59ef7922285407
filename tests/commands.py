"""Running the `tempra` command as a user does, on models written as text."""

import json
import os
import subprocess
import sys

import onnx
import onnx.parser

COMMAND = [sys.executable, "-m", "tempra"]


def model_of(graph, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]>{graph}')


def write_model(path, graph):
    onnx.save(model_of(graph), path)
    return path


def environment(**more):
    """With the same package as the tests import, even if it was found by a relative path."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))} | more


def tempra_command(*arguments, folder=None):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(
        command, cwd=folder, env=environment(), capture_output=True, text=True, timeout=300
    )


def succeed(*arguments, folder=None, status=0):
    done = tempra_command(*arguments, folder=folder)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def report(*arguments, **options):
    return json.loads(succeed(*arguments, "--json", **options))
