"""The same as `rootleaf train`."""

import sys

from rootleaf.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
