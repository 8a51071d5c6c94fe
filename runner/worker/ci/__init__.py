"""The check of a pull request: what differs from production, where it is built, and what that changes."""
