-- For the nuclei marked `asked` in a CTE of (embryo, id, parent, p, asked): the `area` of each Voronoi face with an
-- `other`, and the probability that their cells touch. Rays from the nucleus sample its faces, which end 0.35 spacings
-- outside the hull of the embryo's nuclei. `recipes/contacts.py` fits the coefficients, and
-- `measure.cells.estimate_contacts` is the same estimate for whole embryos, which is too slow here.
CREATE OR REPLACE TEMP MACRO _voronoi_faces(cloud_name) AS TABLE
WITH cloud AS MATERIALIZED (FROM query_table(cloud_name)),
near AS MATERIALIZED (
    SELECT a.embryo, a.id, a.p, b.id AS other, b.p AS q, array_distance(a.p, b.p) AS apart,
        coalesce(a.parent = b.parent, false)::DOUBLE AS sisters
    FROM cloud b JOIN (FROM cloud WHERE asked) a ON a.embryo = b.embryo AND a.p <> b.p
    QUALIFY row_number() OVER (PARTITION BY a.embryo, a.id ORDER BY apart, b.id) <= 24
), spacings AS MATERIALIZED (SELECT embryo, id, list_avg(min(apart, 3)) AS spacing FROM near GROUP BY ALL),
hull AS (
    SELECT c.embryo, d.u, max(array_dot_product(c.p, d.u)) AS reach FROM cloud c, _directions(64) d GROUP BY ALL
), rays AS (
    SELECT embryo, id, p, u, arg_min(other, length) AS other, min(length) AS length
    FROM (
        SELECT n.*, d.u, n.apart ^ 2 / 2 / (array_dot_product(n.q, d.u) - array_dot_product(n.p, d.u)) AS length
        FROM _directions(512) d, near n
    ) WHERE length > 0 AND isfinite(length) GROUP BY ALL
), inside AS (
    SELECT r.*, s.spacing FROM hull h JOIN rays r USING (embryo) JOIN spacings s USING (embryo, id) GROUP BY ALL
    HAVING bool_and(array_dot_product(r.p, h.u) + r.length * array_dot_product(r.u, h.u) <= h.reach + 0.35 * s.spacing)
), faces AS (
    SELECT embryo, id, other, n.sisters, r.spacing, ln(n.apart / r.spacing) AS remoteness,
        sum(r.length ^ 3 * 2 / n.apart) * 4 * pi() / 512 AS area
    FROM inside r JOIN near n USING (embryo, id, other) GROUP BY ALL
)
SELECT *, sqrt(area) / spacing AS width,
    1 / (1 + exp(-(1.61 + 2.49 * width - 3.27 * remoteness + 1.98 * sisters))) AS probability FROM faces;
