"""The plain data that the other packages exchange: jobs, events, reports, snapshots and outcomes."""
