import importlib.metadata
import os

import torch

# Triton reads TRITON_INTERPRET once, as it is imported. So without a GPU the tests in kernels/
# run in a process of their own, which test_interpreter.py starts.
if not any(importlib.metadata.distributions(name="triton")):
    collect_ignore_glob = ["*"]
elif os.environ.get("TRITON_INTERPRET") == "1":
    collect_ignore = ["test_interpreter.py", "test_compile.py"]
elif not torch.cuda.is_available():
    collect_ignore = ["kernels"]
