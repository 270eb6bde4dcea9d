"""What every other folder builds on: errors, files, records, expressions and the store."""
