"""Ctrl-C at the worst moment: just after a file has taken its place."""

import os
import signal
import threading
from contextlib import contextmanager
from unittest import mock

import pytest


@contextmanager
def ctrl_c_after_each_rename():
    """The signal goes to another thread, as the system's would if the main one masked it."""
    replace = os.replace

    def send():
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
        signal.raise_signal(signal.SIGINT)

    def replace_and_signal(*paths):
        replace(*paths)
        (thread := threading.Thread(target=send)).start()
        thread.join()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with mock.patch("os.replace", replace_and_signal), pytest.raises(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGINT, before)
