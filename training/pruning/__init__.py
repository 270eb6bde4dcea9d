"""Finding a smaller catalog that loses little."""
