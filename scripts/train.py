"""`mchf train`, for `accelerate launch scripts/train.py --config RECIPE`."""

import sys

from mchf_llm.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
