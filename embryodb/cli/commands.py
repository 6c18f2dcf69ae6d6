"""Each command, with its public function and a line of help. The function gives the options and the rest."""

COMMANDS = {
    "import": ("import_", "Add tracks, points or images to an atlas."),
    "add-labels": ("add_labels", "Give masks to an image that was imported earlier."),
    "pool": ("pool", "Average embryos into a canonical one."),
    "sql": ("sql", "Answer a query."),
    "register": ("register", "Match fixed specimens to a target, cell for cell."),
    "resample": ("resample", "Resample a registered specimen's image into its target's space."),
    "express": ("express", "Infer where and when genes are on."),
    "suggest": ("suggest", "Rank the times at which to stain a gene next."),
    "map-scrna": ("map_scrna", "Couple sequenced cells to a specimen, and impute their genes."),
    "export": ("export", "Write a specimen in another program's format."),
    "train match": ("train_match", "Train the network of the learned registration methods."),
    "info": ("info", "Summarise the specimens and tables."),
    "validate": ("validate", "Check every file and rule."),
    "annotate": ("annotate", "Correct specimens' metadata or units."),
    "curate": ("curate", "Record names, links or states that you are sure of."),
    "remove": ("remove", "Remove specimens."),
    "log": ("log", "List the commits."),
    "undo": ("undo", "Take back the latest change."),
    "compact": ("compact", "Pack small files into larger ones."),
    "gc": ("gc", "Delete old snapshots and the files that nothing needs."),
}
