"""Sets up a pod for `%tpu_setup --ray`: it reserves the hosts, inspects each, and installs one build on all."""

import contextlib
import os
from dataclasses import replace

from tpu_magic.errors import BadUsage
from tpu_magic.hosts.ray.host import RayHost
from tpu_magic.hosts.ray.install import bring_to_one_build, check_alike, plan_alike
from tpu_magic.hosts.ray.slices import PodRequest
from tpu_magic.machine.interrupts import interrupts_deferred
from tpu_magic.machine.layout import choose_device, layout_for, layout_of
from tpu_magic.options import SetupOptions
from tpu_magic.run.session import Session
from tpu_magic.setup.review import NEEDS_THE_KEPT_CORES, Proposal, review
from tpu_magic.units import counted
from tpu_magic.views.checklist import Checklist
from tpu_magic.views.text import listed


def set_up_pod(session: Session, options: SetupOptions, checklist: Checklist) -> bool:
    """Reserves and prepares the hosts, and returns whether the probe should run next."""
    assert options.ray
    pod_request, pod = PodRequest(options.ray, options.hosts, options.device == "cpu"), session.pod
    is_same = pod is not None and pod.pod_request == pod_request and pod.is_whole()
    if not is_same and not options.dry_run:
        if session.kept_cores.living({}):
            raise BadUsage(NEEDS_THE_KEPT_CORES)
        session.is_set_up, session.setup_options = False, options
        session.move_to(None)
    with contextlib.ExitStack() as unless_taken:
        if not (pod and is_same):
            pod = RayHost(pod_request, session.profile, session.local.root)
            unless_taken.callback(pod.release)
            with checklist.step(f"Reserve hosts on the Ray cluster at {options.ray}"):
                pod.reserve()
        if not _take(session, pod, options, checklist):
            return False
        unless_taken.pop_all()
    session.move_to(pod)
    with interrupts_deferred() as interrupted:
        bring_to_one_build(pod, session.profile, options, session.all_cores, checklist, interrupted)
    pod.end_strays(session.limits)
    first = pod.machines()[0]
    packages, names = (
        first.inspection.installed.packages,
        [*session.profile.libraries, *["libtpu"] * bool(session.chips)],
    )
    versions = ", ".join(f"{name} {packages[name]}" for name in names if name in packages)
    checklist.passed(f"On every host: Python {first.python}, Ray {first.ray}, {versions}")
    return True


def _take(session: Session, pod: RayHost, options: SetupOptions, checklist: Checklist) -> bool:
    """Checks all hosts, and unless there is nothing more to do, makes the pod's layout the session's."""
    machines, tpu = pod.machines(), options.device != "cpu"
    check_alike(machines, tpu=tpu)
    chips = machines[0].inspection.chips if tpu else None
    profile = session.profile_for(options, machines[0].inspection.installed)
    for machine in machines:
        profile.check(options, machine.inspection.installed, chips)
    each = layout_of(chips) if chips else choose_device("cpu", None, {})
    all_cores = replace(each, hosts=len(machines))
    layout = layout_for(all_cores, options.cores)
    addresses = listed([machine.address for machine in machines], 8)
    checklist.say(f"Using {layout}. The {counted(len(machines), 'host')} in order: {addresses}.")
    installed, plans = (
        [machine.inspection.installed for machine in machines],
        plan_alike(profile, options, machines, tpu=tpu),
    )
    variables = {name: os.environ[name] for name in pod.variables() & os.environ.keys()}
    if not review(Proposal(pod, profile, all_cores, layout, installed, plans, variables), session, options, checklist):
        return False
    session.use(profile)
    session.adopt(options, all_cores, layout, chips)
    return True
