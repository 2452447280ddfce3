"""Seeded, open-loop load for the engine."""
