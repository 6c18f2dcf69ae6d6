"""Each command, with its public function and a line of help. The function gives the options and the rest."""

COMMANDS = {
    "import": ("import_", "Add tracks, points or images to an atlas."),
    "add-labels": ("add_labels", "Give masks to an image that was imported earlier."),
    "sql": ("sql", "Answer a query."),
    "resample": ("resample", "Resample a registered specimen's image into its target's space."),
    "export": ("export", "Write a specimen in another program's format."),
    "train match": ("train_match", "Train the network of the learned registration methods."),
}
