"""`mchf train-preference`, for `accelerate launch scripts/train_preference.py --config RECIPE`."""

import sys

from mchf_llm.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train-preference", *sys.argv[1:]]))
