"""What a model's modules, their hooks and the code that they run mean for its steps."""

import inspect
from collections.abc import Iterator
from typing import Any

from torch.nn.modules import module as all_modules

from torch_xla_triton.integrations.transformers.decoding import rope, support

# A `forward` from one of these packages treats all tokens alike, and follows the attention mask.
_KNOWN_FORWARDS = {
    *("torch", "transformers", "torch_xla_triton", "accelerate", "peft", "trl", "liger_kernel"),
    *("kernels", "timm", "torchao", "contextlib"),
}
# Not peft, whose hooks hand each layer an adapter for each row, or a place in the prompt.
_KNOWN_HOOKS = {"torch", "transformers", "torch_xla_triton"}
# `generate` and its callers set these anew for each call, and no step depends on them.
_SET_FOR_EACH_CALL = (
    *("generation_config", "prepare_inputs_for_generation", "rope_deltas", "_cache"),
    *("_require_grads_hook", "_require_grads_hooks"),
)


def _packages(function: Any) -> Iterator[str]:
    """Where it and all that it wraps are defined. `__module__` would be that of the innermost."""
    while function is not None:
        if inner := getattr(function, "__func__", None) or getattr(function, "func", None):
            function = inner
            continue
        name = getattr(function, "__globals__", {}).get("__name__") or type(function).__module__
        yield name.partition(".")[0]
        function = getattr(function, "__wrapped__", None)


class Survey:
    """With `is_vouched`, the user has asked for `decode`, and so their own code is trusted too."""

    def __init__(self, model: Any, is_vouched: bool) -> None:
        from transformers import PreTrainedModel

        self.is_vouched, modules = is_vouched, dict(model.named_modules())
        self._parts = [each for each in modules.values() if isinstance(each, PreTrainedModel)]
        self.ropes = rope.changing(modules.values())
        # Why it cannot run at fixed shapes.
        self.obstacle = support.models_obstacle(model, is_vouched)
        # Code that may look at a token's place or row, or have side effects. It gets the true
        # prompt and batch, and is run for each token.
        self.watcher: str | None = None
        self.has_users_code = False
        # A bias there would carry padding into a recurrent layer's convolution.
        self.has_input_bias = any(
            "in_proj" in name and getattr(module, "bias", None) is not None
            for name, module in modules.items()
        )
        # The attributes whose changes leave a recording valid. See `Driver.skipped`.
        self.ignored = {(id(vars(p)), name) for p in self._parts for name in _SET_FOR_EACH_CALL}
        self._known: set[Any] = set()
        for name, module in modules.items():
            self._look_at_hooks(name or "the model", module)
            if not is_vouched:
                self._look_at_forward(name or "the model", module)
            if "_gradient_checkpointing_func" in vars(module):
                self.ignored.add((id(vars(module)), "_gradient_checkpointing_func"))
        if all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks:
            self._note_watcher("there is a global forward hook")
        kinds = {part.config.model_type for part in self._parts}
        self.may_pad = not (self.obstacle or self.watcher or kinds & {*support.NEED_TRUE_SIZES})

    def _note_watcher(self, cause: str) -> None:
        if not (self.is_vouched or self.watcher):
            self.watcher = cause

    def _look_at_hooks(self, name: str, module: Any) -> None:
        if not (module._forward_hooks or module._forward_pre_hooks):
            return
        hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
        packages = {package for hook in hooks for package in _packages(hook)}
        if packages == {"transformers"}:
            # They collect outputs, or ask for gradients. Trainers add them again and again.
            self.ignored.add((id(vars(module)), "_forward_hooks"))
        elif not packages <= _KNOWN_HOOKS:
            self._note_watcher(f"{name} has a forward hook")

    def _look_at_forward(self, name: str, module: Any) -> None:
        forward = vars(module).get("forward") or type(module).forward
        if id(forward) in self._known or _KNOWN_FORWARDS.issuperset(_packages(forward)):
            self._known.add(id(forward))
            return
        self.has_users_code = True
        parameters = inspect.signature(module.forward).parameters
        kinds = [parameter.kind for parameter in parameters.values()]
        if any("cache" in n or "past" in n for n in parameters) and module not in self._parts:
            self.obstacle = self.obstacle or f"{name} uses the cache in code of its own"
        elif kinds != [inspect.Parameter.POSITIONAL_OR_KEYWORD]:
            self._note_watcher(f"{name} has a forward of its own")
