-- The rows of `nuclei` in the frame nearest to a time (minutes, or a text such as '16h'), with their cells' `name`.
CREATE OR REPLACE TEMP MACRO nuclei_at(specimen, time) AS TABLE
WITH moment AS MATERIALIZED (FROM _frame(specimen, time)),
named AS (SELECT c.* FROM _cells(specimen) c JOIN moment ON c.first_frame <= moment.frame AND c.last_frame >= moment.frame)
FROM (
    SELECT n.*, c.name FROM _nuclei(specimen) n
    JOIN moment ON n.frame = moment.frame JOIN named c ON c.cell = n.cell
    UNION ALL BY NAME FROM _refuse('moment')
) found ORDER BY found.cell OFFSET 0;
