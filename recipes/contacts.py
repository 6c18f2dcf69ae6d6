"""Fit the coefficients in `embryodb/query/sql/_voronoi_faces.sql`: python -m recipes.contacts"""

import tempfile
from pathlib import Path

from embryodb.core.statistics import logistic_regression
from testbed.contacts import FITTED, f1, pairs

TERMS = ["one", "width", "remoteness", "sisters"]

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        found = pairs(Path(folder), FITTED).assign(one=1.0)
    faces = found.dropna(subset="width")
    coefficients = logistic_regression(faces[TERMS].to_numpy(), faces.touch.to_numpy(), precision=0.1)
    print(dict(zip(TERMS, coefficients.round(2).tolist(), strict=True)))
    print("F1 on these frames:", f1(found.touch, found[TERMS] @ coefficients > 0))
