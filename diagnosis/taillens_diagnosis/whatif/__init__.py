"""Predicts a change by replaying the recorded traffic on the fitted engine."""
