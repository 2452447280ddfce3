"""Alerts in the server: their settings, their evaluation and their delivery."""
