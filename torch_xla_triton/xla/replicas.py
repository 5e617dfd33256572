"""The names of torch_xla's private bindings for replicas and their collectives."""

from torch_xla_triton.xla import xlac

COUNT = "_xla_get_replication_devices_count"
OWN_NUMBER = "_xla_get_default_device_ordinal"
COLLECTIVES = (
    *xlac.IN_PLACE_COLLECTIVES,
    *("_xla_all_reduce", "_xla_all_gather", "_xla_all_gather_coalesced", "_xla_all_to_all"),
    *("_xla_reduce_scatter", "_xla_reduce_scatter_coalesced", "_xla_collective_permute"),
    *("_xla_send", "_xla_recv"),
)
