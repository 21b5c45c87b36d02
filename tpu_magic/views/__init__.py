"""Drawing. Views see only snapshots, runs and diagnoses."""
