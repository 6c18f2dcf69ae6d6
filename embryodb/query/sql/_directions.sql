-- Unit vectors spread evenly over the sphere, on a Fibonacci spiral.
CREATE OR REPLACE TEMP MACRO _directions(how_many) AS TABLE
SELECT i AS direction, [sqrt(1 - h * h) * cos(turn), sqrt(1 - h * h) * sin(turn), h]::DOUBLE[3] AS u
FROM (SELECT i, 1 - (2 * i + 1) / how_many AS h, i * pi() * (3 - sqrt(5)) AS turn FROM range(how_many) steps(i));
