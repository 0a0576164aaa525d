"""DPO and RLOO on TRL's trainers, with the same datasets, adapter, pools and run directory as the other methods."""
