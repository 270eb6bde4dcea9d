"""A child process that answers messages, for work that may crash or hang: compilers and kernels."""

import ctypes
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

_PR_SET_PDEATHSIG = 1
_REAP_SECONDS = 30  # a process stuck in a GPU driver can outlive SIGKILL
# No fault raises these. Schedulers send the last two as a warning of the time limit.
_OUTSIDE_SIGNALS = (
    signal.SIGKILL,
    signal.SIGTERM,
    signal.SIGINT,
    signal.SIGHUP,
    signal.SIGUSR1,
    signal.SIGUSR2,
)


class ChildDied(Exception):
    def __init__(self, code: int, last_words: str) -> None:
        cause = (signal.strsignal(-code) or f"signal {-code}") if code < 0 else f"exit status {code}"
        super().__init__(f"{cause}: {last_words}" if last_words else cause)
        self.from_outside = -code in _OUTSIDE_SIGNALS


class ChildTimedOut(Exception):
    pass


class Child:
    """Runs `python -m module`, which calls `parent_connection`. It dies with the thread that started it.

    Unlike multiprocessing, this never imports the user's main script again.
    """

    def __init__(self, module: str, env: Mapping[str, str] | None = None) -> None:
        ours, theirs = socket.socketpair()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed in close)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), str(os.getpid())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                env={**os.environ, **(env or {})},
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
        self._connection = Connection(ours.detach())

    def send(self, message: object) -> None:
        with suppress(OSError):  # a dead child is reported by receive
            self._connection.send(message)

    def receive(self, seconds: float) -> Any:
        try:
            if not self._connection.poll(seconds):
                raise ChildTimedOut
            return self._connection.recv()
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_REAP_SECONDS)
            self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - 2000))
            lines = self._output.read().decode(errors="replace").strip().splitlines()
            raise ChildDied(self._process.returncode or 0, lines[-1][:300] if lines else "") from None

    def kill(self) -> None:
        """End it and whatever it started. Any thread may call this."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_REAP_SECONDS)
        self._connection.close()
        self._output.close()


def die_with_parent(parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # the parent died before that call
        sys.exit(1)


def parent_connection() -> Connection:
    """The child's end."""
    die_with_parent(int(sys.argv[2]))
    # Crashes are routine here. A dump, such as ROCr's gpucore.<pid>, can fill the disk and outlast the time-out.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.set_inheritable(int(sys.argv[1]), False)
    return Connection(int(sys.argv[1]))
