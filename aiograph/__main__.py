"""`python -m aiograph`."""

from aiograph.cli import main

if __name__ == "__main__":
    main()
