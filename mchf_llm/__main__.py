import sys

from mchf_llm.cli.main import main

sys.exit(main())
