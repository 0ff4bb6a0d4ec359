"""Joins the frontend, the passes and the runtimes into what `import mlgraph` offers."""
