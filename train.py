"""`python train.py` is `autoassign train`."""

import sys

from autoassign_jax.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
