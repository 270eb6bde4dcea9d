"""The kinds of catalog that can be timed and launched."""
