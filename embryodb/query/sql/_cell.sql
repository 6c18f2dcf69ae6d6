-- One row: the cell that a name or number means, or else a fault. Where a clone repeats a name, it means the top.
CREATE OR REPLACE TEMP MACRO _cell(of_specimen, of_cell) AS TABLE
WITH asked AS (
    SELECT of_specimen::VARCHAR AS _specimen, of_cell::VARCHAR AS _text, _specimen_fault(of_specimen) AS _fault,
        CASE WHEN typeof(of_cell) = 'VARCHAR' THEN of_cell::VARCHAR END AS _name,
        CASE WHEN typeof(of_cell) <> 'VARCHAR' THEN try_cast(of_cell AS INTEGER) END AS _number
), meant AS (
    SELECT count(*) AS n, min(c.cell) AS cell, max(c.cell) AS last,
        arg_min(c.subtree_end, c.cell) AS subtree_end, arg_min(c.root, c.cell) AS root
    FROM _cells(of_specimen) c, asked WHERE c.name = asked._name OR c.cell = asked._number
)
SELECT meant.cell, meant.subtree_end, meant.root, coalesce(_fault, CASE
    WHEN meant.n = 0 THEN
        concat('Specimen ''', _specimen, ''' has no cell ''', _text, '''. The table cells lists them.')
    WHEN meant.last >= meant.subtree_end THEN
        concat(meant.n, ' cells of ''', _specimen, ''' are named ''', _text, ''', among them ', meant.cell, ' and ',
            meant.last, '. Give the number of one.')
END) AS fault
FROM meant, asked;
