"""Rows that have left the store's file for Parquet files, where every read still finds them."""
