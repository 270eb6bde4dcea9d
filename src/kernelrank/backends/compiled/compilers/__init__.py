"""From a kernel's source to a code object, for each language."""
