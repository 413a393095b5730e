"""Reports the build."""

import torch

import torch_ext
from torch_ext._library import build

print(f"torch_ext            {torch_ext.__version__}")
print(f"PyTorch              {torch.__version__}")
print(f"CPU instruction set  {torch.ops.torch_ext._cpu_instruction_set()}")
print(f"CUDA targets         {build.cuda_targets or 'none (built without CUDA)'}")
print(f"Library              {torch_ext.library_path}")
