"""The store: timings as plain parquet, by revision."""
