"""The same as `rootleaf eval`."""

import sys

from rootleaf.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
