"""`python -m autoassign_jax` is `autoassign`."""

import sys

from autoassign_jax.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
