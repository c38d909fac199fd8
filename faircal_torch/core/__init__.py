"""What every other package builds on: errors, checks, files, and the shared records."""
