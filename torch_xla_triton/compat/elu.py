"""torch_xla 2.9's gradients of `elu`, `celu` and `selu` are wrong for negative inputs.

Its `elu_backward` ignores `is_result`, and takes the input that it is given for the output.
"""

from torch_xla_triton.tracing import dispatch
from torch_xla_triton.tracing.nodes import as_node

backward = as_node(dispatch.decomposition("elu_backward"))
