"""`python -m tempra` is the `tempra` command."""

from tempra.cli import main

if __name__ == "__main__":
    main()
