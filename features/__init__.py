"""Feature expressions for a catalog."""
