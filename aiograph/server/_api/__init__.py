"""The HTTP API that the `langgraph-sdk` clients speak: one module for each group of routes."""
