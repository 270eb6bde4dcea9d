"""The operations: the built-in ones, and those that users declare."""
