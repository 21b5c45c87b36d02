import sys

from tpu_magic.cli import main

sys.exit(main())
