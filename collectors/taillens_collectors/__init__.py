"""Bytes to rows: transports, file formats and engine dialects."""
