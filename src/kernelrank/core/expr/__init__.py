"""The one expression language, for rules, grids, kernel arguments and features."""
