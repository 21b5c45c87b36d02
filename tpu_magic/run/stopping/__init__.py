"""Ends a cell early, without losing what it has trained. This runs in the kernel, and `worker/commands.py` obeys.

The kernel cannot simply kill the cores, since their weights would be lost. Nor can it ask one of them at any moment:
a core's last step ends only when all cores have made that step's collective. So it first brings all cores to the same
place, and then has one of them send its results. If the cores are to be kept and turn out to be in step, they go back
to waiting for a cell instead.

Both sides speak only through the counters of `protocol/counters.py`. The kernel goes through this table from the top.

| When | The kernel writes | The core then | It answers with |
|---|---|---|---|
| An error or a hang | COMMAND = HOLD | waits at the end of its step | |
| Stop or Interrupt | COMMAND = UNWIND | does the same | |
| Straight after either | STOP_AT = the next step | trains up to that step | |
| ... under HOLD | | stands still there | HELD |
| ... under UNWIND | | gets a KeyboardInterrupt there | UNWINDING |
| Kept cores reach no step | BARRED_CALL = UNDECIDED | waits before its next collective | |
| Straight after that | BARRED_CALL = the next call | gets the KeyboardInterrupt there | UNWINDING |
| Kept cores are in step | COMMAND = RESYNC | ends the cell as a success would | `CellEnded` |
| Otherwise, to all | SEND_RESULTS = SEND_SHARDS | finishes its step, posts its shards | HAS_WEIGHTS |
| Then, to one | SEND_RESULTS = SEND_ALL | writes the results | SEND_RESULTS = SENT |

Two commands are written in two moves, so that no core can run past the step or call that is being chosen. Kept cores
are in step if each has STAYS, none has TORN, and all have left the user's code after the same steps and collectives.
After an exception that is tried first, before any HOLD. A core that reaches no step gets its KeyboardInterrupt from
the heartbeat thread, and a core sends its results from a second thread, since its own may be the one that hangs.

Start with `rescue.py`. `resync.py` has the rows for kept cores, and `commands.py` does the writing and the waiting.
"""
