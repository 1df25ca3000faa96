"""A regular package, so that one called `tests` among the installed ones cannot take its place."""
