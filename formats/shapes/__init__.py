"""Shape lists."""
