"""Sends a core's results to the kernel: at the cell's end, in a rescue, or without weights beside a checkpoint.

Results go to disk, since they must outlive the kernel and may exceed its RAM. If the disk is full, they go to a memory
file. A model under torch_xla's FSDP is first put together again from every core's shards.
"""

import contextlib
import io
import os
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from tpu_magic.ipc.exchange import PodExchange, ask
from tpu_magic.machine.files import make_private_folder
from tpu_magic.protocol import counters as c
from tpu_magic.protocol import events as e
from tpu_magic.transfer.models import SHARDED_BY, is_model, is_optimizer, is_scheduler, parameters_of, unwrapped
from tpu_magic.transfer.to_notebook.manifest import Entry, Manifest, Sink
from tpu_magic.transfer.to_notebook.result_pickler import Context
from tpu_magic.transfer.to_notebook.selection import Selection, models_in
from tpu_magic.transfer.to_notebook.write import ResultWriter
from tpu_magic.worker.core import Core
from tpu_magic.worker.cuda.variables import DeviceVariables
from tpu_magic.worker.reporting.secrets import KnownSecrets


class Shards:
    """Tracks one core's FSDP wrappers, and passes their shards to the core that sends the results."""

    def __init__(self, core: Core) -> None:
        self._core = core
        # By order of making, which is the same on all cores.
        self._wrappers: list[weakref.ref[Any]] = []

    def note(self, wrapper: Any) -> None:
        # The layers may outlive every other reference to the wrapper that has their weights.
        vars(wrapper.module.module)[SHARDED_BY] = wrapper
        self._wrappers.append(weakref.ref(wrapper))

    def _living(self) -> dict[int, Any]:
        return {at: wrapper for at, reference in enumerate(self._wrappers) if (wrapper := reference()) is not None}

    def groups(self) -> list[list[int]] | None:
        """Returns the cores that share one copy of the model, if that is not all of them."""
        return next((wrapper.sharding_groups for wrapper in self._living().values()), None)

    def post(self) -> None:
        """Leaves this core's shards where the core that sends the results finds them."""
        core, steps = self._core, self._core.slot[c.STEPS]
        shards = {at: [shard.detach().cpu() for shard in w.sharded_params] for at, w in self._living().items()}
        if core.job.pod and isinstance(core.exchange, PodExchange):
            torch.save((core.rank, steps, shards), pickle_file := io.BytesIO())
            ask(core.job.pod, "leave", (core.exchange.channel, core.place), pickle_file.getvalue())
        elif shards:
            with open(os.dup(core.context.mailboxes[core.index]), "wb") as mailbox:
                mailbox.seek(0)
                mailbox.truncate()
                torch.save(shards, mailbox)
        core.slot[c.POSTED] = steps + 1

    def whole(self, *, at_one_step: bool) -> dict[int, dict[str, Any]]:
        """Returns the whole parameters of each sharded layer, by its id.

        Raises ValueError if the shards do not belong together.
        """
        if not (living := self._living()):
            return {}
        self.post()
        self._core.slot[c.WAIT] = c.IN_COLLECTIVE
        found = self._posts()
        self._core.slot[c.WAIT] = c.NOT_WAITING
        if at_one_step and len({steps for _, steps, _ in found}) > 1:
            raise ValueError("the cores have their shards from different steps")
        posts = {rank: shards for rank, _, shards in found}
        whole: dict[int, dict[str, Any]] = {}
        for at, wrapper in living.items():
            groups = wrapper.sharding_groups or [sorted(posts)]
            members = next(group for group in groups if self._core.rank in group)
            if all(at in posts[rank] for rank in members):  # else it is garbage, which another core has collected
                _join(wrapper, [posts[rank][at] for rank in members], whole)
        return whole

    def _posts(self) -> list[tuple[int, int, Any]]:
        """Waits for each core's rank, step and shards."""
        core, posts = self._core, []
        if core.job.pod and isinstance(core.exchange, PodExchange):
            for place in range(core.world_size):
                pickle_file = ask(
                    core.job.pod, "collect", (core.exchange.channel, place), core.job.layout.host_of(place)
                )
                posts.append(torch.load(io.BytesIO(pickle_file), weights_only=True))
            return posts
        for index in range(core.world_size) if core.exchange else [core.index]:
            slot, path = core.context.counter_file.slots[index], f"/proc/self/fd/{core.context.mailboxes[index]}"
            while not slot[c.POSTED]:
                time.sleep(0.01)
            shards = torch.load(path, weights_only=True, mmap=True) if os.path.getsize(path) else {}
            posts.append((slot[c.RANK], slot[c.POSTED], shards))
        return posts


def _join(wrapper: Any, shards: list[list[Any]], whole: dict[int, dict[str, Any]]) -> None:
    def put(layer: Any, name: str, parameter: Any) -> None:
        whole.setdefault(id(layer), {})[name] = parameter

    ties = list(wrapper.shared_full_param_infos)
    for at, (_, layer, name) in enumerate(wrapper.full_param_infos):
        own, stub = wrapper.sharded_params[at], wrapper.full_params[at]
        # Either way of sharding pads at the end.
        joined = torch.cat([core[at] for core in shards]).flatten()[: own._orig_size.numel()].view(own._orig_size)
        if layer is not wrapper.module:
            put(layer, name, torch.nn.Parameter(joined, own.requires_grad))
            continue
        # flatten_parameters=True has made one of many.
        parts = joined.split(stub._param_numels)
        for (_, owner, key), part, shape in zip(stub._param_infos, parts, stub._param_shapes, strict=True):
            put(owner, key, torch.nn.Parameter(part.view(shape).clone(), own.requires_grad))
        ties += stub._shared_param_infos
    for _, _, layer, name, first_layer, first_name in ties:
        put(layer, name, whole[id(first_layer)][first_name])


def context_for(core: Core, selection: Any, **settings: Any) -> Context:
    def before_read(tensor: Any) -> None:
        core.slot[c.TICKS] += 1
        if tensor.requires_grad and tensor.is_leaf and core.runtime.is_pending(tensor):
            core.runtime.flush(tensor.device)  # one graph, as on the other cores, and not one for each weight

    baseline = selection.baseline
    return Context(selection.namespace, baseline, baseline.changes(), on_device_read=before_read, **settings)


class ResultSender:
    """Sends one core's results, at most once for each cell."""

    def __init__(self, core: Core) -> None:
        self._core = core
        # Until the inputs are loaded, and where nobody wants results, there is none.
        self.selection: Selection | None = None
        self._turn = threading.Lock()
        self._is_done = False

    def expect(self, selection: Selection | None) -> None:
        self.selection, self._is_done = selection, False
        self._core.slot[c.HAS_PROGRAM] = selection is not None

    def let_go(self) -> None:
        """Drops the selection, which holds the values that the cell has replaced."""
        self.selection = None

    @contextlib.contextmanager
    def _disk(self, manifest: Manifest, label: str, *scopes: Mapping[str, Any]) -> Iterator[list[Sink]]:
        """Opens a results file for this core alone, since a sender that was given up on may still be writing."""
        core = self._core
        manifest.file = f"{label}-{core.job.attempt}-{core.place}"
        try:
            make_private_folder(folder := Path(core.cell.results.folder))
            fd = os.open(folder / manifest.file, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
        except OSError as error:
            manifest.disk_trouble = str(error.strerror)
            yield []
            return
        try:
            yield [Sink(fd, "disk", core.lasting_state(KnownSecrets).filter(*scopes))]
        finally:
            os.close(fd)

    def _manifest(self) -> Manifest:
        core = self._core
        rank = None if core.is_job_process and core.job.mode in ("once", "single") else core.rank
        steps = core.slot[c.STEPS] + (core.context.counter_file.slots[0][c.STEPS] if core.is_job_process else 0)
        return Manifest(core=rank, step=steps, is_mid_step=bool(core.slot[c.IN_STEP]))

    def _announce(self, manifest: Manifest, disk: list[Sink], *, lacks_weights: bool = False) -> None:
        known = self.selection.keys if self.selection else {}
        keys = {number: known[number] for number in (manifest.numbers() if known else ()) if number in known}
        secrets = {gap: secret for sink in disk for gap, secret in sink.taken_out.items()}
        self._core.emit(e.ResultsWritten(manifest.as_json(), lacks_weights, keys, secrets))

    def send_results(self, *, locals_too: list[dict[str, Any]] | None = None) -> None:
        """Writes the results and tells the kernel. A rescue passes `locals_too`, whose models are sent as well."""
        with self._turn:
            if self._is_done or self.selection is None:
                return
            core, manifest = self._core, self._manifest()
            core.state(DeviceVariables).to_the_host()
            is_rescue = locals_too is not None
            whole = core.lasting_state(Shards).whole(at_one_step=is_rescue)

            def publish(*, is_complete: bool) -> None:
                manifest.is_complete = is_complete
                self._announce(manifest, disk)

            with self._disk(manifest, "values", *(locals_too or [])[:20]) as disk:
                sinks = [*disk, Sink(core.context.files[1].fd, "memory")]
                writer = ResultWriter(context_for(core, self.selection, whole=whole), sinks, manifest)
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

    def send_without_weights(self, stateful: Mapping[str, Any], series: int) -> None:
        """Sends a checkpoint's objects without its values, so that the kernel can do without the cores."""
        if self.selection is None:
            return
        objects = {keyword: unwrapped(value) for keyword, value in stateful.items()}
        without_weights = {
            id(p) for model in filter(is_model, objects.values()) for p in model.state_dict(keep_vars=True).values()
        }
        without_weights &= {id(p) for model in filter(is_model, objects.values()) for p in model.parameters()}
        for optimizer in filter(is_optimizer, objects.values()):
            if all(id(p) in without_weights for p in parameters_of(optimizer)):
                without_weights.add(id(optimizer))
        manifest = self._manifest()
        names = {id(unwrapped(value)): name for name, value in list(self.selection.namespace.items())}
        label = f"hollow-{series}-{os.urandom(2).hex()}"
        with self._core.state(DeviceVariables).on_the_host(), self._disk(manifest, label, objects) as disk:
            writer = ResultWriter(
                context_for(self._core, self.selection, without_weights=frozenset(without_weights)), disk, manifest
            )
            writer.add_definitions()
            for keyword, value in sorted(objects.items(), key=lambda item: not is_model(item[1])):
                optimizer = value.optimizer if is_scheduler(value) else value
                if not is_optimizer(optimizer) or id(optimizer) in without_weights:
                    name, number = names.get(id(value), keyword), writer.context.numbers.get(id(value))
                    group = None if number is None else writer.context.changes.group_of.get(number)
                    role: Any = "model" if is_model(value) else "data"
                    entry = Entry([name], role, type(value).__name__, True, [name], group=group, keyword=keyword)
                    writer.add(entry, value)
        self._announce(manifest, disk, lacks_weights=True)
