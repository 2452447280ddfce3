"""OTLP over HTTP and gRPC. Transport only: a handler decides what an export means."""
