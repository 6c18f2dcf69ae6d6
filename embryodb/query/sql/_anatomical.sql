-- Nuclei in anatomical axes, if the specimen has them or is matched to one that does, and else as they are.
-- The specimen keeps its own size: the transform's scale and its spline are left out.
CREATE OR REPLACE TEMP MACRO _anatomical(of_specimen := NULL) AS TABLE
WITH oriented AS (SELECT DISTINCT a.specimen AS target FROM _stored_curated_axes() a),
maps AS (
    SELECT t.specimen, t.frame, t.matrix AS m,
        cbrt(abs(array_dot_product(t.matrix[1:3]::DOUBLE[3],
            array_cross_product(t.matrix[5:7]::DOUBLE[3], t.matrix[9:11]::DOUBLE[3])))) AS scale
    FROM _stored_transforms(of_specimen) t SEMI JOIN oriented ON oriented.target = t.target
    ANTI JOIN oriented ON oriented.target = t.specimen
    QUALIFY t.target = min(t.target) OVER (PARTITION BY t.specimen)
)
SELECT n.* REPLACE (
    coalesce((m[1] * n.x + m[2] * n.y + m[3] * n.z + m[4]) / scale, n.x) AS x,
    coalesce((m[5] * n.x + m[6] * n.y + m[7] * n.z + m[8]) / scale, n.y) AS y,
    coalesce((m[9] * n.x + m[10] * n.y + m[11] * n.z + m[12]) / scale, n.z) AS z),
    maps.m IS NOT NULL OR n.specimen IN (FROM oriented) AS anatomical
FROM _nuclei(of_specimen) n LEFT JOIN maps ON maps.specimen = n.specimen AND maps.frame = n.frame;
