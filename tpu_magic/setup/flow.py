"""`%tpu_setup`: inspect, plan, apply, prove."""

from __future__ import annotations

import os
from dataclasses import replace

from tpu_magic.host.chips import find_chips
from tpu_magic.options import SetupOptions
from tpu_magic.run.interrupts import interrupts_deferred
from tpu_magic.session import Session
from tpu_magic.setup.choose import choose_host, layout_for


def set_up(session: Session, options: SetupOptions) -> None:
    session.host = choose_host(options.device, find_chips(session.root), os.environ)
    session.layout = layout_for(session.host, options.cores)
    if options.timeout:
        session.limits = replace(session.limits, startup=options.timeout)
    with interrupts_deferred() as interrupted:
        if not session.is_proven:
            session.prove(interrupted, print)
    session.is_set_up = True
