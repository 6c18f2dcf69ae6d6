"""Each command, with its public function and a line of help. The function gives the options and the rest."""

COMMANDS = {
    "sql": ("sql", "Answer a query."),
}
