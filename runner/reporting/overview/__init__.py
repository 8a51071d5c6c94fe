"""All of a store's jobs at a glance: a digest of the history, and the page that is made from it."""
