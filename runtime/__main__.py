"""`python -m runtime` is the `ovdet` command."""

from runtime.cli import main

main()
