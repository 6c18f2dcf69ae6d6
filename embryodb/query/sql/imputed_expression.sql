-- Every sequenced gene in every cell of each mapped frame, in the units of the counts. Computed when asked for.
-- Columns: specimen, cell, nucleus, frame, time, gene, value, and support, from 0 to 1, for how far to trust it.
CREATE OR REPLACE TEMP VIEW imputed_expression AS
SELECT c.specimen, c.cell, c.nucleus, c.frame, c.time, g.gene,
    (g.low + (g.high - g.low) / (255 * 255) * list_inner_product(
        c.weights, [(level::FLOAT * level) FOR level IN list_select(g.levels, c.profiles)]
    ))::FLOAT AS value,
    c.support
FROM _stored_scrna_genes() g JOIN _stored_scrna_coupling() c ON c.specimen = g.specimen AND c.frame = g.frame;
