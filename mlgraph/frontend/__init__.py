"""From `.mlg` text to the tensor dialect."""
