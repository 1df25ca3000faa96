"""How much input is accepted. The parser is recursive, and its time grows with the code's length."""

FILE_BYTES = 100_000_000
CODE_CHARACTERS = 1_000_000
CELLS = 5_000
NESTING = 100
