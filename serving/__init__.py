"""The endpoint, its client and the dispatcher."""
