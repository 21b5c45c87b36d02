"""Lists all that a cell has made or changed, and has it written as results."""

from collections.abc import Callable, Iterator, Mapping
from types import FunctionType
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset

from tpu_magic.protocol.job import RETURN_VALUE, ResultRules
from tpu_magic.transfer.cpu_pickling import is_code, is_data
from tpu_magic.transfer.kept.baseline import KeptBaseline
from tpu_magic.transfer.models import ATOMS, find_models, is_model, trained_kinds, unwrapped
from tpu_magic.transfer.to_cores.pack import Inputs
from tpu_magic.transfer.to_notebook.find_changes import Baseline, Root
from tpu_magic.transfer.to_notebook.manifest import Entry, Role, as_variable, is_users, variable_of
from tpu_magic.transfer.to_notebook.write import ResultWriter

# Models first: they matter most if room or time runs out, and later results may be made of their layers.
_ORDER: tuple[Role, ...] = ("trained", "model", "data", "changed", "deleted", "other")
# How many objects of a result are searched for a model.
_SEARCHED = 20_000
_MOST_CHANGED = 100_000


class _Candidate(NamedTuple):
    """Holds a result that is yet to be written."""

    entry: Entry
    value: Any
    root: Root | None = None


def models_in(name: str, value: Any) -> list[tuple[str, Any]]:
    """Returns the models with weights that a value holds. A data set with a transform, or a loss, holds none."""
    return [pair for pair in find_models({name: value}, _SEARCHED) if any(True for _ in pair[1].parameters())]


class Selection:
    """Chooses a cell's results. It is made before the cell runs, to know the inputs as they arrived."""

    def __init__(
        self,
        namespace: Mapping[str, Any],
        received: Inputs,
        rules: ResultRules,
        kept_baseline: KeptBaseline | None = None,
    ) -> None:
        self.namespace, self.given, self._rules = namespace, {*received.values, *rules.deletable}, rules
        self._kept_baseline = kept_baseline
        if kept_baseline:
            self._before, self.baseline, self.keys = kept_baseline.before, kept_baseline.baseline, kept_baseline.keys
            self.given |= kept_baseline.inputs & namespace.keys()
        else:
            self._before, self.keys = dict(namespace), {}
            self.baseline = Baseline(received.values, received.nodes(), namespace, received.is_written)
        # What a spawned function has made, and could not pass on to the cell.
        self.lost_on_cores: dict[str, str] = {}

    def write(self, writer: ResultWriter, unnamed: Mapping[str, Any], on_models_written: Callable[[], None]) -> None:
        """Writes all results, wanted ones and models first. `unnamed` has the models that no variable holds."""
        items = list(self._changed_inputs(writer))
        items += self._new_values({name for item in items for name in item.entry.names})
        items += [_Candidate(Entry([name], "model", "", True, [name]), model) for name, model in unnamed.items()]
        items.sort(key=lambda item: (not item.entry.is_wanted, _ORDER.index(item.entry.role), not is_model(item.value)))
        for name in self._rules.asked_for:
            if name not in self.namespace and name != RETURN_VALUE:  # a call that has failed says so itself
                writer.lose(name, "the cell did not define it", matters=True)
        for name, why in self.lost_on_cores.items():
            writer.lose(name, why, matters=True)
        writer.manifest.imports = {name: self._rules.imports[name] for name in self._imported()}
        writer.add_definitions()
        models_are_left = sum(item.entry.role in ("trained", "model") for item in items)
        for item in items:
            self._write(writer, item)
            if item.entry.role in ("trained", "model") and not (models_are_left := models_are_left - 1):
                on_models_written()

    def _write(self, writer: ResultWriter, item: _Candidate) -> None:
        entry, value, root = item
        if trouble := writer.add(entry, value, writer.changed_parts(root) if root else ()):
            self._lose(writer, item, trouble)
        # A Trainer cannot leave its core, and the model that it alone holds can.
        for path, model in (
            models_in(entry.names[0], value) if entry.role in ("model", "changed") and not is_model(value) else ()
        ):
            if id(model) not in writer.context.written and id(model) not in writer.context.numbers:
                own_name = as_variable(path)
                self._write(writer, _Candidate(Entry([own_name], "model", "", entry.is_wanted, [own_name]), model))

    def _lose(self, writer: ResultWriter, item: _Candidate, trouble: str) -> None:
        (entry, value, root), name = item, item.entry.names[0]
        is_data_or_model = is_model(value) or root is not None or entry.role == "data"
        writer.lose(", ".join(entry.names), trouble, matters=name in self._rules.asked_for or is_data_or_model)
        if entry.is_wanted and root:
            writer.manifest.outdated += entry.names
        elif entry.is_wanted and not self._is_made_for_the_device(name):
            writer.manifest.unbound.append(name)

    def _is_made_for_the_device(self, name: str) -> bool:
        """Says whether the cell may have rebound an input for the device, as in `loader = tpu.loader(loader)`.

        The notebook then keeps its own, or the cell could not run again.
        """
        kinds = (DataLoader, Dataset, *trained_kinds())
        return name in self.given and isinstance(self._before.get(name), kinds)

    def _is_wanted(self, name: str) -> bool:
        return self._rules.names is None or variable_of(name) in self._rules.asked_for

    def _imported(self) -> list[str]:
        """Returns the names that the notebook imports anew, since a core has its own versions of some functions."""
        names = self._rules.imports.keys() & self.namespace.keys() - {*self._rules.asked_for}
        return sorted(name for name in names if name == "tpu" or _is_imported(self.namespace[name]))

    def _changed_inputs(self, writer: ResultWriter) -> Iterator[_Candidate]:
        for group, roots in enumerate(writer.context.changes.groups):
            is_wanted = any(self._is_wanted(name) for root in roots for name in root.names)
            for root in roots:
                binds = [name for name in root.names if unwrapped(self.namespace.get(name)) is root.value]
                role: Role = "trained" if root.is_trained else "changed"
                kind = f"{type(root.value).__module__}.{type(root.value).__name__}"
                changed = [node for node in root.nodes if writer.context.changes.group_of.get(node) == group]
                entry = Entry(root.names, role, kind, is_wanted, binds, group=group, changed=changed[:_MOST_CHANGED])
                yield _Candidate(entry, root.value, root)

    def _new_values(self, changed: set[str]) -> Iterator[_Candidate]:
        imported = set(self._imported())
        for name, value in list(self.namespace.items()):
            is_as_it_was = self._is_as_it_was(name, value)
            if name in self._rules.asked_for and is_as_it_was:
                if name not in changed:
                    yield _Candidate(Entry([name], "data", "", True, [name]), value)
            elif not is_as_it_was and (name in self._rules.asked_for or (is_users(name) and name not in imported)):
                role = _role(name, value := unwrapped(value))
                yield _Candidate(Entry([name], role, type(value).__name__, self._is_wanted(name), [name]), value)
        for name in self.given - self.namespace.keys():
            yield _Candidate(Entry([name], "deleted", is_wanted=self._is_wanted(name)), None)

    def _is_as_it_was(self, name: str, value: Any) -> bool:
        return not self._is_bound(name, value) and not (
            self._kept_baseline and self._kept_baseline.has_changed(name, value)
        )

    def _is_bound(self, name: str, value: Any) -> bool:
        if name not in self._before:
            return not (self._kept_baseline and self._kept_baseline.is_untouched(name, value))
        before = self._before[name]
        is_equal = type(value) in ATOMS and type(value) is type(before) and value == before
        return not is_equal and unwrapped(value) is not unwrapped(before)

    def bound(self) -> set[str]:
        """Returns the names that the cell has assigned."""
        return {name for name, value in list(self.namespace.items()) if self._is_bound(name, value)}


def _is_imported(value: Any) -> bool:
    return is_code(value) and not (isinstance(value, FunctionType | type) and value.__module__ == "__main__")


def _role(name: str, value: Any) -> Role:
    if is_model(value) or (not is_code(value) and models_in(name, value)):
        return "model"
    return "data" if is_data(value) else "other"
