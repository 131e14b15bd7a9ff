"""Where a sequence's images lie, which positions their tokens take, and their embeddings."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from qrun._step import Floats, Indices
from qrun._vision.settings import Picture, VisionSettings

_KEPT_BYTES = 256 << 20


class Images:
    """The tower, and its latest results: an image may span steps, and be asked about again."""

    def __init__(self, settings: VisionSettings, embed: Callable[[Floats, Indices], Floats]) -> None:
        self.settings = settings
        self._embed = embed
        self._kept: OrderedDict[bytes, Floats] = OrderedDict()
        self._bytes = 0

    def embeddings(self, picture: Picture) -> Floats:
        from qrun._vision.patches import patches

        if picture.digest not in self._kept:
            while self._bytes > _KEPT_BYTES:
                self._bytes -= self._kept.popitem(last=False)[1].nbytes
            rows = self._kept[picture.digest] = self._embed(*patches(picture, self.settings))
            self._bytes += rows.nbytes
        self._kept.move_to_end(picture.digest)
        return self._kept[picture.digest][:, : self.settings.width]


class Layout:
    """Of one sequence that has images."""

    def __init__(self, pictures: Sequence[Picture], images: Images) -> None:
        self.pictures, self.images = pictures, images
        self.mutual = images.settings.mutual
        self.end = pictures[-1].stop
        self.positions = np.repeat(np.arange(self.end, dtype=np.int32)[:, None], 3, axis=1)  # on each axis
        self.shift = 0  # from a later token's index to its position
        for picture in pictures if images.settings.axes else ():
            # An image takes as many positions as its longer side has tokens.
            rows, columns = np.divmod(np.arange(picture.stop - picture.start), picture.columns)
            offsets = np.stack([np.zeros_like(rows), rows, columns], axis=1)
            self.positions[picture.start : picture.stop] = picture.start + self.shift + offsets
            saved = len(offsets) - max(picture.rows, picture.columns)
            self.positions[picture.stop :] -= saved
            self.shift -= saved

    def within(self, start: int, stop: int) -> Iterator[Picture]:
        return (each for each in self.pictures if each.start < stop and start < each.stop)

    def before(self, place: int) -> int:
        """The last place up to this one where a step may end."""
        return next((each.start for each in self._split_at(place)), place)

    def after(self, place: int) -> int:
        """The first from this one on."""
        return next((each.stop for each in self._split_at(place)), place)

    def _split_at(self, place: int) -> Iterator[Picture]:
        return self.within(place, place) if self.mutual else iter(())


def lay_out(pictures: Sequence[Picture], tokens: int, images: Images | None) -> Layout | None:
    if not pictures:
        return None
    ends = [0, *(end for picture in pictures for end in (picture.start, picture.stop)), tokens]
    if not images or ends != sorted(ends):
        raise ValueError("pictures need a tower, and must lie one after another within the prompt")
    return Layout(pictures, images)
