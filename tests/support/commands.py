"""Running the `tempra` command as a user does, on models written as text."""

import io
import json
import logging
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

import numpy as np
import onnx
import onnx.parser
import pytest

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


def in_process(*arguments):
    """The command's `main`, without the second that a new process spends on imports."""
    from tempra.cli import main

    out, errors, logger = io.StringIO(), io.StringIO(), logging.getLogger("tempra")
    with (
        mock.patch.object(sys, "argv", ["tempra", *map(str, arguments)]),
        mock.patch.object(logger, "handlers", []),
        redirect_stdout(out),
        redirect_stderr(errors),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    logger.setLevel(logging.NOTSET)
    return subprocess.CompletedProcess(
        arguments, ended.value.code, out.getvalue(), errors.getvalue()
    )


def text_of(*arguments, status=0):
    done = in_process(*arguments)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def report_of(*arguments, status=0):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text_of(*arguments, "--json", status=status), parse_constant=refuse)


def read_npz(path):
    with np.load(path) as archive:
        return dict(archive)
