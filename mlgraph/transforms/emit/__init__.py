"""Writes the lowered IR out, as source text and a plan. Nothing here decides anything."""
