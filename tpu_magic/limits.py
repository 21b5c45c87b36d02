"""Holds every default deadline and threshold, each with its reason. Times are in seconds."""

from dataclasses import dataclass

from tpu_magic.units import GIB


@dataclass(frozen=True)
class Limits:
    """Groups the limits in one object, so that tests can replace it and shorten minutes to seconds."""

    # A healthy TPU starts in well under a minute; libtpu's own metadata retries take about one.
    startup: float = 180
    # For a deadlock in which every core has come to rest. It only outlasts the delays of our own reports.
    proven: float = 0.5
    # The collective logs differ, and a core is still on its way. The wait lets it arrive, so the right one is named.
    mismatch: float = 10
    # Killing a healthy eight-hour run is worse than missing a hang for a while.
    idle: float = 300
    # A run that has shown long healthy gaps is allowed this multiple of the longest.
    gap_factor: float = 10
    # Preprocessing, evaluation and compiles can keep a CPU busy for very long with no step.
    busy: float = 3600
    # Enough for a last upload or flush by a thread that the cell left running.
    exit: float = 30
    # An alarm that nobody answers burns quota. `Keep waiting` buys the same time again.
    unanswered: float = 900
    # The heartbeat beats ten times a second, and a compile delays it by some 30 ms.
    heartbeat: float = 2
    # A killed process can spend this long in the driver, giving up its chip and its memory.
    release: float = 60
    # A program that has just ended, such as `!python train.py`, needs a moment to let go of the chips.
    handover: float = 3
    # The driver frees the chips of somebody else's killed process in 2 to 3 s, after its descriptors are gone.
    teardown: float = 15
    # For the kernel to pass on a secret. Colab waits 10 s for its own page, and Kaggle 40 s for its server.
    secret: float = 120
    # A thread or program that is still writing gets this long. One that logs for ever must not hold the TPU.
    writing: float = 900
    # For a cell's `except KeyboardInterrupt` and `finally` to save what they like.
    unwind: float = 60
    # For a whole rescue: a compile of the last step, and tens of GiB from the device to the disk.
    rescue: float = 300
    # A core copies out a tensor far more often than this, unless its device waits for a collective that never ends.
    stuck_rescuer: float = 15
    # The same where a core is dead or the cores are deadlocked, so that a step which has not ended hardly will.
    doomed_rescuer: float = 2
    # A heartbeat thread that is silent for this many seconds is shut out by a native call.
    silent_rescuer: float = 3
    # For the other kept cores to reach the exception that one has raised, or the cell's end. A compile does not count.
    resync: float = 15
    # For an interrupted kept core to get from one collective to the next, where all stop alike.
    next_call: float = 1
    # For kept cores that are replaced to run their exit hooks, which flush logs.
    exit_hooks: float = 5
    # For a tracker to take the last values and upload them. It goes on in the background after that.
    tracker: float = 60
    # For a host of a pod to answer. Its actor does little else, and Ray itself takes a minute to notice.
    silent_host: float = 11
    # For a retry to get a whole slice again. A preempted one is created anew, which takes some minutes.
    new_slice: float = 1800
    # Bytes of results that are loaded into the kernel, at most. Its free RAM is the real bound.
    results: float = float("inf")
    # Hundreds of large programs, and a tenth of the disk that Kaggle gives a notebook.
    compile_cache: int = 2 * GIB
    # Attempts in a row that fail without getting further, before --retries gives up.
    fruitless_attempts: int = 3
