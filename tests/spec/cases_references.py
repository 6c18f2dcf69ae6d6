ROWS = [
    "INSERT INTO reference_cards VALUES ('canonical', 'Toys.', 2, ['Us'], 'CC0', [], 'abc')",
    "INSERT INTO reference_arrays VALUES ('canonical', 'times', [2], [0, 1])",
    "INSERT INTO reference_annotations VALUES ('canonical', 0, 'tissue', 'gut', 0.5)",
    """INSERT INTO reference_contacts SELECT specimen, frame, min(cell), max(cell), 1, 0.5, false, 2 FROM nuclei
    WHERE specimen = 'canonical' GROUP BY ALL ORDER BY frame DESC LIMIT 1""",
]
