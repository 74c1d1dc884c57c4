import sys

from rlhfuse.cli import main

sys.exit(main())
