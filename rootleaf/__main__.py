import sys

from rootleaf.cli.main import main

sys.exit(main())
