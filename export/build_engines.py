"""`python export/build_engines.py` is `ovdet build`."""

import sys

from runtime.cli import main

if __name__ == "__main__":
    main(["build", *sys.argv[1:]])
