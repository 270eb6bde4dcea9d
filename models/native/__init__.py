"""The native scorer: a model lowered to flat tables, and the C extension that runs them."""
