-- One row: the cell that a name or number means, or else a fault. Where a clone repeats a name, it means the top.
CREATE OR REPLACE TEMP MACRO _cell(of_specimen, of_cell) AS TABLE
WITH asked AS (
    SELECT of_specimen::VARCHAR AS _specimen, of_cell::VARCHAR AS _text, _specimen_fault(of_specimen) AS _fault,
        CASE WHEN typeof(of_cell) = 'VARCHAR' THEN _name_key(of_cell::VARCHAR) END AS _key,
        CASE WHEN typeof(of_cell) <> 'VARCHAR' THEN try_cast(of_cell AS INTEGER) END AS _number
), meant AS (
    SELECT count(c.exact) AS n, min(c.exact) AS cell, max(c.exact) AS last, min(c.name) AS close,
        arg_min(c.subtree_end, c.exact) AS subtree_end, arg_min(c.root, c.exact) AS root
    FROM (
        SELECT c.name, c.subtree_end, c.root, CASE WHEN _key IS NULL OR c.key = _key THEN c.cell END AS exact
        FROM (SELECT c.*, _name_key(c.name) AS key FROM _cells(of_specimen) c) c
        JOIN asked ON c.cell >= coalesce(_number, 0) AND c.cell <= coalesce(_number, 2147483647)
        WHERE lower(c.key) = lower(_key) OR c.cell = _number
    ) c
)
SELECT meant.cell, meant.subtree_end, meant.root, coalesce(_fault, CASE
    WHEN meant.n = 0 THEN
        concat('Specimen ''', _specimen, ''' has no cell ''', _text, '''. ',
            coalesce('Did you mean ''' || meant.close || '''?', 'The table cells lists them.'))
    WHEN meant.last >= meant.subtree_end THEN
        concat(meant.n, ' cells of ''', _specimen, ''' are named ''', _text, ''', among them ', meant.cell, ' and ',
            meant.last, '. Give the number of one.')
END) AS fault
FROM meant, asked;
