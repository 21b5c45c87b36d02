"""Sends a core's results to the kernel: at the cell's end, in a rescue, or hollow beside a checkpoint."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tpu_magic.machine.files import make_private_folder
from tpu_magic.protocol import board as b
from tpu_magic.protocol import events as e
from tpu_magic.transfer.models import is_model, is_optimizer, is_scheduler, parameters_of, unwrapped
from tpu_magic.transfer.result_pickler import Context
from tpu_magic.transfer.result_writer import ResultWriter
from tpu_magic.transfer.selection import Selection, models_in
from tpu_magic.transfer.store import Entry, Manifest, Sink
from tpu_magic.worker.cuda.variables import DeviceVariables
from tpu_magic.worker.seat import Seat
from tpu_magic.worker.secrets import KnownSecrets
from tpu_magic.worker.shards import Shards


def context_for(seat: Seat, selection: Any, **settings: Any) -> Context:
    def before_read(tensor: Any) -> None:
        seat.slot[b.TICKS] += 1
        if tensor.requires_grad and tensor.is_leaf and seat.runtime.is_pending(tensor):
            seat.runtime.flush(tensor.device)  # one graph, as on the other cores, and not one for each weight

    baseline = selection.baseline
    return Context(selection.namespace, baseline, baseline.changes(), on_device_read=before_read, **settings)


class Delivery:
    """One core's. It gives its results at most once for each cell."""

    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        # Until the inputs are loaded, and where nobody wants results, there is none.
        self.selection: Selection | None = None
        self._turn = threading.Lock()
        self._is_done = False

    def expect(self, selection: Selection | None) -> None:
        self.selection, self._is_done = selection, False
        self._seat.slot[b.HAS_PROGRAM] = selection is not None

    def let_go(self) -> None:
        """The selection holds the values that the cell has replaced."""
        self.selection = None

    @contextlib.contextmanager
    def _disk(self, manifest: Manifest, label: str, *scopes: Mapping[str, Any]) -> Iterator[list[Sink]]:
        """A file for each giver: one that was given up on may still be writing."""
        seat = self._seat
        manifest.file = f"{label}-{seat.job.attempt}-{seat.place}"
        try:
            make_private_folder(folder := Path(seat.cell.results.folder))
            fd = os.open(folder / manifest.file, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
        except OSError as error:
            manifest.disk_trouble = str(error.strerror)
            yield []
            return
        try:
            yield [Sink(fd, "disk", seat.state(KnownSecrets).filter(*scopes))]
        finally:
            os.close(fd)

    def _manifest(self) -> Manifest:
        seat = self._seat
        core = None if seat.is_body and seat.job.mode in ("once", "single") else seat.rank
        steps = seat.slot[b.STEPS] + (seat.shared.board.slots[0][b.STEPS] if seat.is_body else 0)
        return Manifest(core=core, step=steps, is_mid_step=bool(seat.slot[b.IN_STEP]))

    def _announce(self, manifest: Manifest, disk: list[Sink], *, is_hollow: bool = False) -> None:
        known = self.selection.keys if self.selection else {}
        keys = {number: known[number] for number in (manifest.numbers() if known else ()) if number in known}
        secrets = {gap: secret for sink in disk for gap, secret in sink.taken_out.items()}
        self._seat.emit(e.ResultsWritten(manifest.as_json(), is_hollow, keys, secrets))

    def deliver(self, *, locals_too: list[dict[str, Any]] | None = None) -> None:
        """`locals_too` is for a rescue: the models among those variables come as well."""
        with self._turn:
            if self._is_done or self.selection is None:
                return
            seat, manifest = self._seat, self._manifest()
            seat.state(DeviceVariables).to_the_host()
            is_rescue = locals_too is not None
            whole = seat.state(Shards).whole(at_one_step=is_rescue)

            def publish(*, is_complete: bool) -> None:
                manifest.is_complete = is_complete
                self._announce(manifest, disk)

            with self._disk(manifest, "values", *(locals_too or [])[:20]) as disk:
                sinks = [*disk, Sink(seat.shared.files[1].fd, "memory")]
                writer = ResultWriter(context_for(seat, self.selection, whole=whole), sinks, manifest)
                unnamed = self._models_among(locals_too or [])
                # Plain data may wait for a collective for ever, so a rescue sends the models ahead.
                self.selection.write(writer, unnamed, lambda: publish(is_complete=False) if is_rescue else None)
            publish(is_complete=True)
            self._is_done = True

    def _models_among(self, frames: list[dict[str, Any]]) -> dict[str, Any]:
        assert self.selection
        namespace = self.selection.namespace
        named = {id(unwrapped(value)) for value in list(namespace.values())} | self.selection.baseline.numbers.keys()
        found: dict[str, Any] = {}
        for variables in reversed(frames):  # from the outside in: a model's `forward` has its layers as variables
            for path, model in (pair for item in variables.items() for pair in models_in(*item)):
                name = path.rpartition(".")[2]
                if id(model) not in named and name.isidentifier() and name != "self":
                    found[f"{name}_rescued" if name in namespace else name] = model
                    named.update(map(id, model.modules()))
        return found

    def deliver_hollow(self, stateful: Mapping[str, Any], series: int) -> None:
        """The objects of a checkpoint without the values that it has, so that the kernel can do without the cores."""
        if self.selection is None:
            return
        objects = {keyword: unwrapped(value) for keyword, value in stateful.items()}
        hollow = {
            id(p) for model in filter(is_model, objects.values()) for p in model.state_dict(keep_vars=True).values()
        }
        hollow &= {id(p) for model in filter(is_model, objects.values()) for p in model.parameters()}
        for optimizer in filter(is_optimizer, objects.values()):
            if all(id(p) in hollow for p in parameters_of(optimizer)):
                hollow.add(id(optimizer))
        manifest = self._manifest()
        names = {id(unwrapped(value)): name for name, value in list(self.selection.namespace.items())}
        label = f"hollow-{series}-{os.urandom(2).hex()}"
        with self._seat.state(DeviceVariables).on_the_host(), self._disk(manifest, label, objects) as disk:
            writer = ResultWriter(context_for(self._seat, self.selection, hollow=frozenset(hollow)), disk, manifest)
            writer.add_definitions()
            for keyword, value in sorted(objects.items(), key=lambda item: not is_model(item[1])):
                optimizer = value.optimizer if is_scheduler(value) else value
                if not is_optimizer(optimizer) or id(optimizer) in hollow:
                    name, number = names.get(id(value), keyword), writer.context.numbers.get(id(value))
                    group = None if number is None else writer.context.changes.group_of.get(number)
                    role: Any = "model" if is_model(value) else "data"
                    entry = Entry([name], role, type(value).__name__, True, [name], group=group, keyword=keyword)
                    writer.add(entry, value)
        self._announce(manifest, disk, is_hollow=True)
