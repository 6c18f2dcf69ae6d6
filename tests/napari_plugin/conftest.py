import numpy as np
import pytest
import tifffile

import embryodb

SHAPE = (3, 6, 24, 300)  # wide enough for a pyramid


@pytest.fixture
def movie(tmp_path):
    """One box that moves and divides, with its masks and links, on voxels of 2 x 0.5 x 0.25 and from 5 h."""
    masks = np.zeros(SHAPE, np.uint16)
    masks[0, 1:4, 4:9, 100:109] = masks[1, 2:5, 8:13, 140:149] = 1
    masks[2, 1:4, 4:9, 200:209], masks[2, 3:6, 14:19, 260:269] = 2, 3
    pixels = np.stack([masks > 0, masks == 3], axis=1).astype(np.uint16) * 200 + 10
    metadata = {"axes": "TCZYX", "Channel": {"Name": ["DAPI", "<b>pax6"]}}
    tifffile.imwrite(tmp_path / "movie.ome.tif", pixels, photometric="minisblack", metadata=metadata)
    (folder := tmp_path / "masks").mkdir()
    for frame, labels in enumerate(masks):
        tifffile.imwrite(folder / f"mask{frame:03}.tif", labels, photometric="minisblack")
    (folder / "res_track.txt").write_text("1 0 1 0\n2 2 2 1\n3 2 2 1\n")
    atlas = tmp_path / "study.atlas"
    options = {"voxel_size": "2,0.5,0.25", "frame_minutes": 4, "start_time": "5h", "gene": ["pax6=1"]}
    embryodb.import_(atlas, tmp_path / "movie.ome.tif", labels=folder, **options)
    return atlas
