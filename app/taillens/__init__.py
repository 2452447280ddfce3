"""Tail-latency diagnosis for LLM inference."""
