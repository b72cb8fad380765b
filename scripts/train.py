#!/usr/bin/env python
"""The same as `jaxdraft train`, for launchers that want a script."""

import sys

from jaxdraft.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
