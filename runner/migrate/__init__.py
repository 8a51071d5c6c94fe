"""Reads what older releases stored. Nothing else knows of their formats."""
