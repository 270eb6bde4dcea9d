"""The endpoint, its client, and the dispatcher."""

from typing import TYPE_CHECKING, Any

from kernelrank.serving.client import Client, EndpointError

if TYPE_CHECKING:
    from kernelrank.serving.dispatcher import Dispatch, Dispatcher

__all__ = ["Client", "Dispatch", "Dispatcher", "EndpointError"]


def __getattr__(name: str) -> Any:
    """The dispatcher loads on first use, so that the client alone needs no NumPy."""
    if name not in ("Dispatch", "Dispatcher"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kernelrank.serving import dispatcher

    return getattr(dispatcher, name)
