"""Hearing SIGHUP, from before a model loads."""

import os
import signal


class Hangups:
    """It asks for a reload, unless it means that the terminal has closed."""

    def __init__(self) -> None:
        self.is_pending = False
        self._had_terminal = os.isatty(2)
        signal.signal(signal.SIGHUP, self._hear)

    def _hear(self, *_: object) -> None:
        if self._had_terminal and not os.isatty(2):
            signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the shell sends one too
            signal.raise_signal(signal.SIGTERM)
        else:
            self.is_pending = True
