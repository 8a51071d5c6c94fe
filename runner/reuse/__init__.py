"""The rules of reuse, as pure functions: what cannot be shown to be current is built."""
