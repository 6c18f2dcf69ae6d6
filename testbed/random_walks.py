"""Large lineages that are quick to make."""

import numpy as np


def forest(founders, frames=400, seed=0, grows=None):
    """Nuclei that walk at random and divide every 50 to 90 frames, numbered frame by frame as trackers do.

    After the frame `grows`, one daughter of each division is lost at once, so that the frames grow no larger.
    """
    rng = np.random.default_rng(seed)
    place, wait = rng.uniform(0, 160, (founders, 3)), rng.integers(1, 70, founders)
    places, parents, first = [place], [np.full(founders, -1)], 0
    for frame in range(1, frames):
        mother = np.repeat(np.arange(len(place)), (wait >= 0) * (1 + (wait == 0)))
        wait = np.where(wait[mother] == 0, rng.integers(50, 90, len(mother)), wait[mother] - 1)
        if grows and frame > grows:
            wait[1:][mother[1:] == mother[:-1]] = -1
        parents.append(first + mother)
        first += len(place)
        places.append(place := place[mother] + rng.normal(0, 0.3, (len(mother), 3)))
    frame = np.repeat(np.arange(frames), list(map(len, places)))
    return {"frame": frame, "parent": np.concatenate(parents), "position": np.concatenate(places)}
