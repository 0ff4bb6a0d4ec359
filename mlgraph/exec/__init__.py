"""Runs plans. Only the reference interpreter knows the IR."""
