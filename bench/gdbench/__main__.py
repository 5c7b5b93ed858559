"""The entry point of `python -m gdbench`."""

from gdbench.cli import main

if __name__ == "__main__":
    main()
