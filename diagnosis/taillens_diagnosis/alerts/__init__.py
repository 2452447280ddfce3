"""Alert rules, as functions of time and data."""
