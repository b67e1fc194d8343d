import os

import torch

# Under the interpreter these rehearse on the CPU, which is what `tools/gpu_check.py --cpu` does.
if not torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1":
    collect_ignore_glob = ["*"]
