"""`%tpu_setup`: inspect, plan, apply, prove."""

from __future__ import annotations

import os
import sys
from dataclasses import replace
from importlib import metadata

from packaging.utils import canonicalize_name

from tpu_magic.errors import SetupError
from tpu_magic.host.chips import find_chips
from tpu_magic.options import SetupOptions
from tpu_magic.record.store import newly_killed
from tpu_magic.run.interrupts import interrupts_deferred
from tpu_magic.session import Session
from tpu_magic.setup.backend import check_backend, describe_swap, may_replace
from tpu_magic.setup.choose import choose_host, layout_for
from tpu_magic.setup.environment import environment_notes
from tpu_magic.setup.inspection import Installed, inspect_environment
from tpu_magic.setup.loaded import remove_abandoned_copies
from tpu_magic.setup.plan import Plan, make_plan
from tpu_magic.setup.probe import STAGES
from tpu_magic.setup.retire import retire_torch_tpu
from tpu_magic.views.checklist import Checklist
from tpu_magic.views.history import headline

_MENDABLE = ("version-mismatch", "libtpu-mismatch", "tensorflow-conflict")


class Setup:
    def __init__(self, session: Session, options: SetupOptions, checklist: Checklist) -> None:
        self._session, self._options, self._checklist = session, options, checklist
        # Packages that were replaced after this process had imported them.
        self.stale_imports: list[str] = []

    def run(self) -> None:
        try:
            self._run()
        finally:
            self._checklist.fail_pending()

    def _run(self) -> None:
        session, options = self._session, self._options
        for record in [] if options.dry_run else newly_killed():
            self._checklist.caution(f"{headline(record)} See `%tpu_runs {record.id}`.")
        installed = inspect_environment()
        check_backend(options, installed)
        chips = find_chips(session.root)
        host = choose_host(options.device, chips, os.environ)
        layout = layout_for(host, options.cores)
        self._tpu = not host.virtual
        why = " There is no TPU here, so runs are rehearsals." * (host.virtual and options.device == "auto")
        self._checklist.say(f"Using {layout}.{why}")
        plan = self._plan(installed)
        for note in (*plan.notes, *environment_notes(os.environ, host)):
            self._checklist.say(note)
        if options.dry_run:
            for line in (*(problem.message for problem in plan.problems), *plan.steps(installed)):
                self._checklist.say(line)
            return self._checklist.say(
                "Dry run: " + ("nothing was changed." if plan.changes_packages else "nothing to do.")
            )
        session.is_set_up, session.setup_options = False, options
        session.host, session.layout, session.chips = host, layout, chips if self._tpu else None
        if options.timeout:
            session.limits = replace(session.limits, startup=options.timeout)
        session.reap_strays()
        remove_abandoned_copies()
        session.wait_for_chips(lambda: False)  # before a long download, not after it
        self._apply(plan, installed)
        try:
            prove(session, self._checklist)
        except SetupError as error:
            self._second_try(error, plan)
        session.is_set_up = True

    def _plan(self, installed: Installed, *, strict: bool = False) -> Plan:
        if self._options.version == "nightly":
            from tpu_magic.setup.indexes import nightly_plan

            return nightly_plan(installed, tpu=self._tpu)
        replacing = may_replace(self._options, installed)
        return make_plan(installed, tpu=self._tpu, wanted=self._options.version, strict=strict, may_replace=replacing)

    def _second_try(self, error: SetupError, tried: Plan) -> None:
        """The first plan trusts what is likely to work, such as another patch of torch. This one does not."""
        if error.diagnosis.code not in _MENDABLE or self._options.version == "nightly":
            raise error
        installed = inspect_environment()
        plan = self._plan(installed, strict=True)
        is_tensorflows_fault = error.diagnosis.code == "tensorflow-conflict"
        if is_tensorflows_fault and (not plan.changes_packages or self._options.no_install):
            raise error
        if not (plan.is_essential or is_tensorflows_fault) and plan.environment == tried.environment:
            names = " ".join(f"{name}=={installed.packages.get(name, '')}" for name in ("torch", "torch_xla"))
            fix = f"the versions match, so a file may be damaged: `%pip install --force-reinstall --no-deps {names}`."
            raise SetupError(replace(error.diagnosis, fix=fix))
        self._checklist.fail_pending()
        self._apply(plan, installed)
        prove(self._session, self._checklist)

    def _apply(self, plan: Plan, installed: Installed) -> None:
        self._session.overrides = plan.environment
        if self._options.no_install and plan.is_essential:
            raise SetupError(plan.problems[0])
        for problem in plan.problems:
            self._checklist.caution(problem.message)
        if plan.changes_packages and not self._options.no_install:
            self._install(plan, installed)
            installed = inspect_environment()
        shown = [name for name in ("torch", "torch_xla", *["libtpu"] * self._tpu) if name in installed.packages]
        python = "Python {}.{}".format(*installed.python)
        self._checklist.passed(", ".join([python, *(f"{name} {installed.packages[name]}" for name in shown)]))

    def _install(self, plan: Plan, before: Installed) -> None:
        from tpu_magic.setup.indexes import cpu_torch_flags, cpu_torch_index
        from tpu_magic.setup.install import EnvironmentUntouched, apply_plan

        imported = _imported_packages()

        def on_changed(names: list[str]) -> None:
            self.stale_imports += [name for name in names if canonicalize_name(name) in imported]
            self._session.end_launcher()
            if "torch-tpu" in plan.remove:
                retire_torch_tpu()
                self._checklist.say(describe_swap(plan, before, cpu_torch_index()))

        try:
            apply_plan(plan, plan.installer_flags + cpu_torch_flags(plan, before), self._checklist, on_changed)
        except EnvironmentUntouched as error:
            if plan.is_essential:
                raise SetupError(error.diagnosis) from None
            self._checklist.fail_pending()
            cause = error.diagnosis.message.partition("\n")[0]
            self._checklist.caution(f"{cause} Training does not need {', '.join(plan.install)}, so setup goes on.")


def _imported_packages() -> set[str]:
    owners = metadata.packages_distributions()
    # Python 3.10 knows the modules only of packages that list them, so a module's own name counts too.
    return {canonicalize_name(name) for module in list(sys.modules) for name in owners.get(module, [module])}


def prove(session: Session, checklist: Checklist) -> None:
    if session.is_proven:
        return checklist.passed("The runtime is proven already, and the launcher is warm")

    def on_passed(stage: str, seconds: float) -> None:
        checklist.passed(stage, seconds)
        if stage != STAGES[-1]:
            checklist.begin(STAGES[STAGES.index(stage) + 1])

    checklist.begin(STAGES[0])
    with interrupts_deferred() as interrupted:
        session.prove(interrupted, on_passed)
