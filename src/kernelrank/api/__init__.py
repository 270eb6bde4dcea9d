"""What the commands and the Python functions both call: the stages, put together."""
