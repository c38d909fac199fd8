"""`python -m faircal_torch` is the `faircal` command."""

from .cli import main

if __name__ == "__main__":
    raise SystemExit(main())
