"""The endpoint, its client, and the dispatcher."""

from kernelrank.serving.client import Client, EndpointError

__all__ = ["Client", "EndpointError"]
