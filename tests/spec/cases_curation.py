ROWS = ["""INSERT INTO choices VALUES ('live0', 'canonical', 'role', '"member"')"""]
BREAKS = {"choices.json": ["UPDATE choices SET value = 'member'"]}
