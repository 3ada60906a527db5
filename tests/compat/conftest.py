import os

collect_ignore = [] if os.environ.get("AIOGRAPH_TEST_COMPAT") else ["installed"]
"""The import hook needs a process without the real LangGraph, which test_install.py starts."""
