"""Sends the library's messages to a function."""

import atexit
from collections.abc import Callable
from typing import Literal, get_args

from propfan import _arguments, _native

# In the order of the library's enumeration.
Severity = Literal["debug", "info", "notice", "warning", "error"]


def set_logger(logger: Callable[[Severity, str], object] | None, least: Severity = "notice") -> None:
    """Calls `logger(severity, message)` for messages of at least `least` severity, from any thread, one at a time.

    None restores the default, which writes to stderr from the severity that $PROPFAN_LOG names.
    """
    severities = get_args(Severity)
    if least not in severities:
        raise _arguments.refuse("least", f"one of {severities}", least)
    if logger is not None and not callable(logger):
        raise _arguments.refuse("logger", "a function of (severity, message)", logger)
    _native.set_logger(logger and (lambda number, text: logger(severities[number], text)), severities.index(least))


atexit.register(set_logger, None)
