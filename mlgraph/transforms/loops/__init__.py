"""Makes small loops fast. `split` frees their rows of each other, and `sink` makes a kernel of each."""
