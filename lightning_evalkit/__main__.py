import sys

from lightning_evalkit.cli import main

sys.exit(main())
