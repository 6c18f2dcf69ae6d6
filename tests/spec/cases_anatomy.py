ROWS = [
    "INSERT INTO curated_axes VALUES ('canonical', NULL, 'F1', 'anterior')",
    "INSERT INTO curated_annotations VALUES ('canonical', NULL, 'F1', 'tissue', 'gut')",
    "INSERT INTO named_annotations VALUES ('canonical', 'Ea', 'tissue', 'gut')",
    "INSERT INTO annotations VALUES ('canonical', 0, 'tissue', 'gut', 0.5)",
]
ARGUMENTS = {"neighbours": {"time": "305"}}
