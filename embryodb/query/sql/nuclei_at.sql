-- The rows of `nuclei` in the frame nearest to a time (minutes, or a text such as '16h'), with their cells' `name`.
CREATE OR REPLACE TEMP MACRO nuclei_at(specimen, time) AS TABLE
WITH at_frame AS MATERIALIZED (FROM _frame(specimen, time)),
named AS (
    SELECT c.* FROM _cells(specimen) c
    JOIN at_frame ON c.first_frame <= at_frame.frame AND c.last_frame >= at_frame.frame
)
FROM (
    SELECT n.*, c.name FROM _nuclei(specimen) n
    JOIN at_frame ON n.frame = at_frame.frame JOIN named c ON c.cell = n.cell
    UNION ALL BY NAME FROM _refuse('at_frame')
) found ORDER BY found.cell OFFSET 0;
