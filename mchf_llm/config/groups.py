"""The headings under which `--help` lists options."""

OUTPUT = "Output and resuming"
SAMPLING = "Sampling"
KERNEL = "Kernel"
OPTIMIZATION = "Optimization"
LORA = "LoRA"
MEMORY = "Memory and speed"
LOGGING = "Logging and Hub"
