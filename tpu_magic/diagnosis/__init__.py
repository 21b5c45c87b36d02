"""Lists the known failures, and recognises them in logs and exceptions. It is pure, so any process can use it.

`catalogue.py` has every diagnosis code with its cause and fix, and `finding` there makes a `Diagnosis`. A `Rule`
(`rule.py`) ties words in a log to a code; the rules are in `families/`, and `rules.py` searches a log for them.
`exceptions.py` applies them to an exception that has ended a run. `removed.py` knows what torch_xla has removed, from
the generated list in `removed_names.py`.

A log is matched by stable words first, then by the raising frame, and then by its status code alone. That way a new
wording still gets its family, and a cause wins over its effects.

Start with `Diagnosis` at the end of `catalogue.py`, and then read `rule.py`.
"""
