"""`taillens bench`: open-loop load for any OpenAI-style server."""
