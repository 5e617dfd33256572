"""Lightning's own XLA support is for TPUs. Without this, it leaves a model on the CPU."""

import functools
import importlib
import sys
from typing import Any

import torch
import torch_xla


def lightning_strategy() -> Any:
    """A strategy that makes a Lightning `Trainer` use one XLA device, and sync before each batch.

    Example:
        After `init()`, with either `lightning` or `pytorch_lightning` imported::

            trainer = lightning.Trainer(strategy=torch_xla_triton.lightning_strategy())
    """
    package = "lightning.pytorch" if "lightning.pytorch" in sys.modules else "pytorch_lightning"
    accelerator, strategy = _classes(package)
    return strategy(torch_xla.device(), accelerator())


@functools.cache
def _classes(package: str) -> tuple[type, type]:
    lightning: Any = importlib.import_module(package)

    class Accelerator(lightning.accelerators.Accelerator):
        def setup_device(self, device: torch.device) -> None:
            """torch_xla has done that."""

        def teardown(self) -> None:
            torch_xla.sync()

        @staticmethod
        def parse_devices(devices: Any) -> int:
            if str(devices).strip() != "1":
                raise ValueError(f"lightning_strategy() uses one device, not devices={devices!r}.")
            return 1

        @staticmethod
        def get_parallel_devices(devices: int) -> list[torch.device]:
            return [torch_xla.device()]

        @staticmethod
        def auto_device_count() -> int:
            return 1

        @staticmethod
        def is_available() -> bool:
            return True

        @staticmethod
        def name() -> str:
            return "xla"

    class Strategy(lightning.strategies.SingleDeviceStrategy):
        def batch_to_device(self, *args: Any, **kwargs: Any) -> Any:
            torch_xla.sync()  # Lightning knows where a step ends, also in validation.
            return super().batch_to_device(*args, **kwargs)

    return Accelerator, Strategy
