"""All that is particular to hipDNN."""
