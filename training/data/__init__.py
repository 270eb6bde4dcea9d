"""From the store's rows to the arrays that a ranker learns from."""
