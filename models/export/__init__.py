"""A model as source code that another library can commit: a C header, or a Python file."""
