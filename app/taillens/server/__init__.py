"""`taillens serve`: one process with the store, the OTLP receivers, the collectors and the dashboard."""
