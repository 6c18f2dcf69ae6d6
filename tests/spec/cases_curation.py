ROWS = [
    """INSERT INTO choices VALUES ('live0', 'canonical', 'role', '"member"')""",
    "INSERT INTO anchors VALUES ('gone', 1, '17', NULL, 0, 1, 2, 3, 4)",
    "INSERT INTO cell_anchors VALUES ('live0', 'canonical', 'F01', '17', true)",
    "INSERT INTO uncurated_links SELECT specimen, nucleus, NULL, 1, false, NULL, NULL FROM nuclei LIMIT 1",
]
BREAKS = {
    "choices.json": ["UPDATE choices SET value = 'member'"],
    "curated_names.keyed": ["UPDATE curated_names SET cell_name = NULL, source_id = NULL"],
    "curated_states.keyed": ["UPDATE curated_states SET cell_name = NULL, source_id = NULL"],
}
