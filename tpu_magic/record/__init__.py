"""What a run leaves on disk. The format is in docs/formats.md."""
