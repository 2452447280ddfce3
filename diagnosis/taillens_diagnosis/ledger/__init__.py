"""Divides each request's time among causes, and says who delayed whom."""
