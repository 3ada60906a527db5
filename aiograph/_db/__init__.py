"""Connections, deadlines, migrations and batching, for every part that keeps tables in a database."""
