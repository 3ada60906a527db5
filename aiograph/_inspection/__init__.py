"""Stored threads as plain data, for the command line and the inspector. No graph is needed."""
