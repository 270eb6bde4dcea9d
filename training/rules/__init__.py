"""Which instances serve which problems, learned from the rows that exist, are missing or failed."""
