"""A pickle of a `Run` from an earlier release looks for its classes here."""

from tpu_magic.protocol.outcome import CoreSummary, Run

__all__ = ["CoreSummary", "Run"]
