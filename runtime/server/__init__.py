"""The OpenAI-compatible HTTP server. It uses only the public `Engine`."""
