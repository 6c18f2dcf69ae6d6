-- Each stain and reporter against its replicates: its median `agreement` with them (1 is perfect and 0 is chance),
-- its `status`, and whether it was `used`. Other columns: gene, target, kind, stage, specimen, n_cells, share_on.
CREATE OR REPLACE TEMP VIEW replicate_agreement AS
SELECT e.gene, e.specimen AS target, e.kind, e.stage, e.source AS specimen, e.agreement, e.status,
    e.status IN ('confirmed', 'unconfirmed') AS used, e.n_cells, e.share_on
FROM _stored_expression_sources() e;
