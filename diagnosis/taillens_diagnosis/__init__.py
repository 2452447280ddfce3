"""Rows to answers: metrics, the ledger, mixed batches and replay."""
