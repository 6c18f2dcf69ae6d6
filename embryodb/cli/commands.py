"""Each command, with its public function and a line of help. The function gives the options and the rest."""

COMMANDS = {
    "import": ("import_", "Add tracks, points or images to an atlas."),
    "sql": ("sql", "Answer a query."),
    "export": ("export", "Write a specimen in another program's format."),
}
