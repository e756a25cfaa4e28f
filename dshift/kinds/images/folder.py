"""A folder of pictures as a table. A subfolder's name is the label of the pictures in it."""

import pyarrow as pa

from dshift.io.formats.frames import FrameTable
from dshift.io.location import Location
from dshift.kinds.images.pictures import ENDING

FILE, IMAGE = "file", "image"


def pictures_in(folder: Location) -> list[str]:
    """Their paths within it; none unless most of its files are pictures."""
    paths = [file.url[len(folder.url) + 1 :] for file in folder.files()]
    paths = [path for path in paths if not any(name.startswith(".") for name in path.split("/"))]
    pictures = [path for path in paths if ENDING.search(path)]
    return pictures if len(pictures) > len(paths) / 2 and not any(p.endswith(".parquet") for p in paths) else []


class PictureFolder(FrameTable):
    def __init__(self, folder: Location, paths: list[str], label: str) -> None:
        labels = pa.array([path.partition("/")[0] if "/" in path else None for path in paths], pa.string())
        places = [{"path": (folder / path).url} for path in paths]
        super().__init__({FILE: paths, IMAGE: places, label: labels}, str(folder))
        self.location, self.key, self.annotations = folder, FILE, frozenset({FILE})
