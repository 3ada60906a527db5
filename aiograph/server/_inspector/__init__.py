"""The inspector: a page, and the read-only routes behind it. It changes threads through the API."""
