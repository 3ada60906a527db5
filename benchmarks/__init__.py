"""What aiograph costs beside other engines. Run `python -m benchmarks --help`."""
