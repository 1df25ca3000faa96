# The stored notebooks are input for the tests, and nbval must not run them.
collect_ignore = ["stored"]
