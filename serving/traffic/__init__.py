"""What clients report of their launches and timings: sending it, storing it, and reading it."""
