"""What users are shown: the report on a compiled call, as text and as a page, and progress on a terminal."""
