"""Runs plans on a GPU. All but `hardware` is shared with the emulator."""
