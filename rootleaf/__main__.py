import sys
from pathlib import Path

# `python -m` puts the current folder first on the path, and it may be someone else's run folder.
if Path("run.json").exists() and sys.path[0] == str(Path.cwd()):
    del sys.path[0]

from rootleaf.cli.main import main

sys.exit(main())
