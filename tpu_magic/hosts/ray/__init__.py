"""A pod: the same job on every host of a slice, through Ray.

kernel: RayHost ── driver process: Crew, FileSync, Reservation ── an actor a host: Station, with a SlotAgent for each lane
"""
