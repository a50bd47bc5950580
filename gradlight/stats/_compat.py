"""The private names of torch that the kernels use."""

import torch

foreach_copy_ = torch._foreach_copy_
