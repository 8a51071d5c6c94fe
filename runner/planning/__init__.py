"""From a selection to a plan, as functions over a plain graph."""
