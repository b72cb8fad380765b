"""`python -m jaxdraft.cli` is the `jaxdraft` command."""

import sys

from jaxdraft.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
