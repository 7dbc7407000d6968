"""The editor's operations, where snapshots and the store meet. Each takes a version, and changes return the next."""
