"""Drawing, as HTML, text and widgets. Views see only snapshots, runs, records and diagnoses."""
