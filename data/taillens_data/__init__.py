"""The tables, and the DuckDB store that keeps them."""
