"""Shows XLA tensors as CUDA tensors to chosen packages.

Note [As CUDA]

Libraries assert `x.is_cuda`, compare `x.device.type` with "cuda" and allocate on "cuda". Changing
those answers for everyone would mislead PyTorch itself. So the chosen packages are compiled from a
syntax tree in which such expressions call the module `__as_cuda__` instead:

    x.is_cuda                      __as_cuda__.is_cuda(x)
    x.device.type                  __as_cuda__.type_of(x.device)
    torch.ones(3, device=where)    torch.ones(3, device=__as_cuda__.placed(where, torch.ones))
    torch.cuda.synchronize()       __as_cuda__.cuda.synchronize()

Their files do not change, so Triton, which reads a kernel's source, sees none of this. Dynamo sees
ordinary calls, and inlines them. A module was rewritten if it has the global `__as_cuda__`.

A `torch.device` is always the true one: `x.device` stays `xla:0`, and may be handed to any code.
Only the *name* "cuda" changes its meaning, at the moment that it leaves the package.

`python -m torch_xla_triton train.py` chooses the *whole program*: the script, and every module that
it imports which can have tensors. "cuda" then means XLA whatever tensors a function holds, and
whole_program.py covers the places where PyTorch itself would turn to CUDA.
"""
