"""Gets the relaxed QM7 molecules of github.com/qmlcode/tutorial, as one extended XYZ file."""

import gzip
import hashlib
import io
import tarfile
import zlib
from pathlib import Path

from scatterzoo.core.errors import UserError
from scatterzoo.core.files import atomic_write

_FILE = "qm7/qm7.extxyz.gz"
_COMMIT = "da714b16201955b9d5ce2efaab824da55a0c2807"
_URL = f"https://github.com/qmlcode/tutorial/archive/{_COMMIT}.tar.gz"
# Of the converted text: GitHub does not promise that an archive keeps its bytes.
_SHA256 = "0d5e6ad0172c889454d3ac37fd703d629dc5bdc098625329a70f9e0dc056b767"


def qm7_file(data_dir: Path, cache_dir: Path) -> Path:
    """The file in ``data_dir`` if it is there, else one that is downloaded to ``cache_dir``."""
    import pooch

    for path in (data_dir / _FILE, cache_dir / _FILE):
        if path.is_file():
            return path
    by_hand = f"Try again, or save the molecules as extended XYZ in {data_dir / _FILE}"
    archive = io.BytesIO()
    try:
        pooch.HTTPDownloader(timeout=30)(_URL, archive, None)
        text = _convert(archive.getvalue())
    except (OSError, EOFError, ValueError, KeyError, tarfile.TarError, zlib.error) as error:
        raise UserError(f"Could not download {_URL} ({type(error).__name__}). {by_hand}") from error
    if hashlib.sha256(text).hexdigest() != _SHA256:
        raise UserError(f"The download of {_URL} has the wrong checksum. {by_hand}")
    with atomic_write(cache_dir / _FILE) as temporary:
        temporary.write_bytes(gzip.compress(text))
    return cache_dir / _FILE


def _convert(archive: bytes) -> bytes:
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        opened = ((member.name, tar.extractfile(member)) for member in tar)
        files = {name.partition("/")[2]: file.read() for name, file in opened if file}
    lines = []
    for record in files["hof_qm7.txt"].decode().splitlines():
        name, energy, estimate = record.split()
        count, _, *atoms = files[name].decode().strip().splitlines()
        comment = (
            f"Properties=species:S:1:pos:R:3 id={int(Path(name).stem)} energy={energy} "
            f'energy_dftb3={estimate} energy_unit=kcal/mol pbc="F F F"'
        )
        lines += [count.strip(), comment, *(" ".join(atom.split()) for atom in atoms)]
    return "\n".join([*lines, ""]).encode()
