"""The devices that torch_xla finds through its entry points: PJRT_DEVICE=GPU, CUDA and HOST.

Every `import torch_xla` loads this module, so it imports the rest of the package only when one of
these devices is used.
"""

import os
from typing import Any

from torch.distributed.rendezvous import _rendezvous_handlers
from torch_xla.experimental.plugins import DevicePlugin

from torch_xla_triton.xla import importing

DEVICE_BACKENDS = {"GPU": "gpu", "CUDA": "gpu", "HOST": "host"}


class _Plugin(DevicePlugin):
    backend: str

    def __init__(self) -> None:
        super().__init__()
        importing.after_torch_xla()
        # torch_xla looks the name up exactly as it was typed.
        device = os.environ.get("PJRT_DEVICE", "").strip().upper()
        if device in DEVICE_BACKENDS:
            os.environ["PJRT_DEVICE"] = device
        # `init()` may make a plugin after it has started the back end, whose handler has to stay.
        handler = _rendezvous_handlers.get("xla")
        has_started = getattr(handler, "__module__", "").startswith("torch_xla_triton.device.")
        if DEVICE_BACKENDS.get(device) == self.backend and not has_started:
            _rendezvous_handlers["xla"] = self._start_and_meet
        self._options: dict[str, Any] = {}

    def _start_and_meet(self, url: str, **settings: Any) -> Any:
        """For `xla://` in a program that never calls `init()`. Starting installs our handler."""
        from torch_xla_triton.api.start import start

        start(self.backend)
        return _rendezvous_handlers["xla"](url, **settings)

    def library_path(self) -> str:
        from torch_xla_triton import _C

        try:
            from torch_xla_triton.api.start import start
            from torch_xla_triton.runtime.options import client_options

            start(self.backend)
            self._options = client_options(self.backend)
        except Exception as error:
            # torch_xla would abort on an exception from here.
            _C.refuse_to_start(str(error))
        return _C.__file__

    def client_create_options(self) -> dict[str, Any]:
        return self._options

    def configure_single_process(self) -> None:
        """Nothing to do: the client's options follow from the environment."""


class GpuPlugin(_Plugin):
    backend = "gpu"

    def physical_chip_count(self) -> int:
        from torch_xla_triton.runtime.options import gpu_process_count

        return gpu_process_count()

    def requires_xla_coordinator(self) -> bool:
        from torch_xla_triton.runtime import coordinator, options

        try:
            process = options.current_process()
            if process.world_size > 1:
                coordinator.prepare(process.rank)
            return process.world_size > 1
        except ValueError:
            return False  # library_path() reports it.


class HostPlugin(_Plugin):
    backend = "host"
