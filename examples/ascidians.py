"""How alike are five Phallusia embryos (Guignard et al. 2020), cell for cell?

python examples/ascidians.py FOLDER_OF_MASTODON_FILES ascidians.atlas
"""

import sys
from pathlib import Path

import embryodb

folder, atlas = Path(sys.argv[1]), sys.argv[2]
embryodb.import_(atlas, *sorted(folder.glob("*.mastodon")), voxel_size=0.3, frame_minutes=2)
print(embryodb.pool(atlas))

print("\nThe founders whose progeny vary most in position, with standard deviations in µm and minutes:")
query = """
    SELECT founder, count(*) AS cells, round(sqrt(avg(position_variance)), 1) AS position,
        round(sqrt(avg(division_time_variance)), 1) AS division_time
    FROM stereotypy('canonical') WHERE level = 'cell' AND n_embryos >= 3
    GROUP BY founder ORDER BY position DESC LIMIT 10"""
print(embryodb.sql(atlas, query))
