import sys

from bertgpt.cli import main

sys.exit(main())
