"""Problems, expressions, catalogs, tree ensembles, revisions and the parquet store."""
