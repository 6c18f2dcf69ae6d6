-- The links to check first, least likely first. `source` and `target` are source ids, as `curate --links` takes them.
-- One row for each link with a `probability` below 0.9 that is not pinned: its `kind` (move, gap or division), and the `cell`, `frame`, `time` and
-- position of its later nucleus. `source_nucleus` and `target_nucleus` join `nuclei`.
CREATE OR REPLACE TEMP VIEW doubtful_links AS
WITH doubted AS MATERIALIZED (
    SELECT n.*, c.first_frame = n.frame AS born, CASE WHEN born THEN c.parent ELSE n.cell END AS source_cell
    FROM _stored_nuclei() n JOIN _stored_cells() c ON c.specimen = n.specimen AND c.cell = n.cell
    ANTI JOIN _stored_curated_links() k
        ON k.linked AND k.specimen = n.specimen AND k.target = coalesce(n.source_id, n.nucleus::VARCHAR)
    WHERE n.link_probability < 0.9
), clock AS (
    SELECT f.specimen, f.frame, lag(f.frame) OVER (PARTITION BY f.specimen ORDER BY f.frame) AS previous FROM _stored_frames() f
)
SELECT b.specimen, a.source_id AS source, coalesce(b.source_id, b.nucleus::VARCHAR) AS target,
    b.link_probability AS probability,
    CASE WHEN b.born THEN 'division' WHEN a.frame < f.previous THEN 'gap' ELSE 'move' END AS kind,
    b.cell, b.frame, b.time, b.x, b.y, b.z, a.nucleus AS source_nucleus, b.nucleus AS target_nucleus
FROM doubted b JOIN clock f ON f.specimen = b.specimen AND f.frame = b.frame
JOIN _nuclei() a ON a.specimen = b.specimen AND a.cell = b.source_cell AND a.frame < b.frame
QUALIFY a.frame = max(a.frame) OVER (PARTITION BY b.specimen, b.nucleus)
ORDER BY probability, b.specimen, b.nucleus;
