"""Catalog files and kernel sources. Only the build imports them."""
