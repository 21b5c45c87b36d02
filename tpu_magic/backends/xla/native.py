"""torch_xla's native module, and its counters."""

import torch_xla

native = torch_xla._XLAC


def counter(name: str) -> int:
    return int(native._xla_counter_value(name) or 0)


def fallback_counts() -> dict[str, int]:
    # That one is `.item()`.
    names = (name for name in native._xla_counter_names() if name != "aten::_local_scalar_dense")
    return {name: counter(name) for name in names if name.startswith("aten::")}
