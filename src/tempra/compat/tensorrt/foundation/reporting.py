"""Error reporting. A call that fails tells the recorder or the logger, and gives None or False."""

from __future__ import annotations

import functools
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from tempra.compat.tensorrt.foundation.enums import ErrorCodeTRT, Severity
from tempra.errors import Error

_CODES = {
    "model": ErrorCodeTRT.INVALID_CONFIG,
    "shape": ErrorCodeTRT.INVALID_ARGUMENT,
    "input": ErrorCodeTRT.INVALID_ARGUMENT,
    "file": ErrorCodeTRT.FAILED_INITIALIZATION,
    "device": ErrorCodeTRT.FAILED_EXECUTION,
    "plugin": ErrorCodeTRT.FAILED_COMPUTATION,
}


def left_to_subclass(name: str) -> Callable[..., Any]:
    """A method of one of TensorRT's interfaces that the client must implement."""

    def method(self: object, *_: object) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define `{name}`")

    return method


class Scoped:
    """An object that works in a `with` block. As in TensorRT, leaving the block frees nothing."""

    __slots__ = ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass


class ILogger(Scoped):
    Severity = Severity
    INTERNAL_ERROR, ERROR, WARNING, INFO, VERBOSE = Severity

    def __init__(self, min_severity: Any = WARNING) -> None:
        self.min_severity = min_severity

    def log(self, severity: Any, msg: str) -> None:
        raise NotImplementedError("a logger must define `log`")


class Logger(ILogger):
    def log(self, severity: Any, msg: str) -> None:
        if severity <= self.min_severity:
            sys.stderr.write(f"[Tempra] [{'FEWIV'[severity]}] {msg}\n")


class IErrorRecorder:
    """The client's subclass keeps the errors. Tempra calls only `report_error`."""

    MAX_DESC_LENGTH = 127

    report_error = left_to_subclass("report_error")
    num_errors = left_to_subclass("num_errors")
    get_error_code = left_to_subclass("get_error_code")
    get_error_desc = left_to_subclass("get_error_desc")
    has_overflowed = left_to_subclass("has_overflowed")
    clear = left_to_subclass("clear")


class Reporter(Scoped):
    """An object that can fail. It starts with the logger and the recorder of its maker."""

    logger: Any = None
    error_recorder: Any = None

    def __init__(self, maker: Reporter | ILogger) -> None:
        self.logger = maker.logger if isinstance(maker, Reporter) else maker
        self.error_recorder = maker.error_recorder if isinstance(maker, Reporter) else None

    def __setattr__(self, name: str, value: Any) -> None:
        """Warn of an unknown setting. All those that Tempra reads have a default on the class."""
        if name[0] != "_" and not hasattr(type(self), name):
            self._ignore(f"{type(self).__name__}.{name}", "Tempra has no such setting")
        super().__setattr__(name, value)

    def _report(self, error: Error) -> None:
        if self.error_recorder is None:
            self.logger.log(Severity.ERROR, str(error))
        else:
            code = _CODES.get(error.code, ErrorCodeTRT.UNSPECIFIED_ERROR)
            self.error_recorder.report_error(code, str(error))

    def _ignore(self, what: str, why: str) -> None:
        self.logger.log(Severity.WARNING, f"{what} is ignored: {why}")

    @contextmanager
    def _relaying(self) -> Iterator[None]:
        """Give the client's logger what Tempra logs in this thread."""
        relay, source = _LogRelay(self.logger), logging.getLogger("tempra")
        source.addHandler(relay)
        try:
            yield
        finally:
            source.removeHandler(relay)


class IgnoredSetting:
    """A setting that has no effect in Tempra. A client can read it, and changing it warns."""

    def __init__(self, default: Any, why: str) -> None:
        self._default, self._why = default, why

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, reporter: Reporter | None, owner: type) -> Any:
        return self if reporter is None else vars(reporter).get(self._name, self._default)

    def __set__(self, reporter: Reporter, value: Any) -> None:
        if value != self._default:
            reporter._ignore(self._name, self._why)
        vars(reporter)[self._name] = value


def failing_with(failure: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make a method of a `Reporter` report any `tempra.Error`, and then return `failure`."""

    def decorate(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(self: Reporter, *arguments: Any, **keywords: Any) -> Any:
            try:
                return method(self, *arguments, **keywords)
            except Error as error:
                self._report(error)
                return failure() if callable(failure) else failure

        return call

    return decorate


class _LogRelay(logging.Handler):
    def __init__(self, logger: ILogger) -> None:
        super().__init__()
        self._logger, self._thread = logger, threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread:
            severity = Severity(min(max((logging.CRITICAL - record.levelno) // 10, 0), 4))
            self._logger.log(severity, record.getMessage())
