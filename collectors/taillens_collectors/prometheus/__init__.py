"""Reads the scrapes that a Prometheus server has stored, through its HTTP API."""
