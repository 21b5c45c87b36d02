"""Compares the samples that the cores send of their weights, optimizer settings and batches."""

import math

from tpu_magic.diagnosis.catalogue import Diagnosis, finding
from tpu_magic.protocol import events as e
from tpu_magic.units import counted

# Replicas normally agree in every bit. This allows for a reduction that adds in another order on each core.
_TOLERANCE = 1e-5
_SAME_STEPS = 3
_NOT_AVERAGED = (
    "use `tpu.step(optimizer)` or `xm.optimizer_step(optimizer)` in place of `optimizer.step()`, or add "
    "`--mode single`. To train a model on each core, use `tpu_magic.map`."
)


def _distance(own: tuple[float, ...], other: tuple[float, ...]) -> float:
    """Returns the largest difference between two samples, or 0 if it is within the tolerance."""
    pairs = [pair for pair in zip(own, other, strict=False) if all(map(math.isfinite, pair))]
    distance = max((abs(a - b) for a, b in pairs), default=0)
    return distance if distance > _TOLERANCE * max((abs(a) for a, _ in pairs), default=0) else 0


class ReplicaWatch:
    """Compares one cell's cores. Each comparison returns a diagnosis that ends the run, or None."""

    def __init__(self) -> None:
        self.start_anew()

    def start_anew(self) -> None:
        """Forgets all samples, since each spawn has new cores, which count from 0 again."""
        self._weights: dict[tuple[int, int], tuple[int, e.WeightsSampled]] = {}
        self._settings: dict[int, dict[str, str]] = {}
        self._batches: dict[int, dict[int, e.BatchSampled]] = {}

    def compare_weights(self, rank: int, sample: e.WeightsSampled) -> Diagnosis | None:
        other, first = self._weights.setdefault((sample.optimizer, sample.step), (rank, sample))
        # After a read on one core alone the collectives are out of step, and the watchdog will name that line.
        if first.is_reduced != sample.is_reduced or first.reruns != sample.reruns:
            return None
        if not (distance := max(map(_distance, first.values, sample.values), default=0)):
            return None
        cores = sorted((rank, other))
        message = (
            f"After {counted(sample.step, 'step')}, the weights of cores {cores[0]} and {cores[1]} differ by "
            f"{distance:.2g}, so each core trains a model of its own. "
        )
        if sample.is_reduced:
            cause = "Their gradients are averaged, so they began with other weights, or have updated them otherwise."
            return finding("weights-diverged", message + cause, cores=cores)
        cause = "The optimizer steps without averaging the gradients."
        return finding("weights-diverged", message + cause, fix=_NOT_AVERAGED, cores=cores)

    def compare_settings(self, event: e.Tuned) -> Diagnosis | None:
        first = self._settings.setdefault(event.step, event.settings)
        if not (key := next((key for key, value in event.settings.items() if first.get(key, value) != value), None)):
            return None
        message = (
            f"The cores average their gradients, but the {key} is {first[key]} on one and {event.settings[key]} "
            "on another, so each trains a different model."
        )
        fix = "draw such values in the notebook. For a sweep, run each trial with `tpu_magic.call` or `map`."
        return finding("weights-diverged", message, fix=fix)

    def compare_batches(self, rank: int, sample: e.BatchSampled, cores: int) -> Diagnosis | None:
        """Finds cores that all train on the same batches.

        One batch that never changes is allowed: it is the whole dataset, and training on it is slow but right.
        """
        self._batches.setdefault(sample.step, {})[rank] = sample
        steps = [set(by_rank.values()) for by_rank in self._batches.values() if len(by_rank) == cores]
        if len(steps) < _SAME_STEPS or any(len(samples) > 1 for samples in steps):
            return None
        if len({sample.data for (sample,) in steps}) == 1:
            return None
        message = (
            f"All {cores} cores have trained on the same batches for {len(steps)} steps, and averaged their gradients. "
            f"That does the work of one core, and uses each sample {cores} times."
        )
        return finding("same-data", message)
