"""The models of a store: which were trained, which is promoted, and their records in MLflow."""
