"""Build the wheel, compare it with the checkout, and use it from another folder.

The wheel is installed without its dependencies, which come from this interpreter's environment.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MAPPED = ("configs/", "data/", "models/")


def run(*arguments: object, cwd: Path) -> str:
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    words = list(map(str, arguments))
    print("+", *words, flush=True)
    return subprocess.check_output(words, cwd=cwd, env=environment, text=True)


def build(scratch: Path, tracked: list[str]) -> Path:
    """From a copy of the tracked files, so that nothing stale or private gets in."""
    source = scratch / "source"
    for name in tracked:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name, follow_symlinks=False)
    run(sys.executable, "-m", "build", "--quiet", "--wheel", "--outdir", scratch, cwd=source)
    return next(scratch.glob("*.whl"))


def compare(wheel: Path, tracked: list[str]) -> None:
    files = [name for name in tracked if not (ROOT / name).is_symlink()]
    wanted = {name for name in files if name.startswith("scatterzoo/")}
    wanted |= {f"scatterzoo/{name}" for name in files if name.startswith(MAPPED)}
    found = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    if wanted != found:
        sys.exit(
            f"The wheel lacks {sorted(wanted - found)} and has extra {sorted(found - wanted)}. "
            "See `packages` and `package-data` in pyproject.toml."
        )


def install(wheel: Path, scratch: Path) -> Path:
    """Returns the new environment's ``bin`` folder."""
    venv.create(scratch / "env")
    python = scratch / "env" / "bin" / "python"
    pip = sys.executable, "-m", "pip", "--python", python
    run(*pip, "install", "--quiet", "--no-deps", wheel, cwd=scratch)
    # A plain path entry: the editable install's own hook in that folder is not run.
    (site,) = (scratch / "env").glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return python.parent


def use(programs: Path, scratch: Path) -> None:
    work = scratch / "work"
    work.mkdir()
    scatterzoo = programs / "scatterzoo"
    if str(scratch / "env") not in run(scatterzoo, "list", cwd=work):
        sys.exit("The command that ran was not the wheel's.")
    print(run(scatterzoo, "train", "run_dir=run", cwd=work))
    score = json.loads((work / "run" / "metrics.json").read_text())["test/exact_match"]
    if score < 0.5:
        sys.exit(f"The default model did not learn: its exact match is {score}.")
    (work / "verbs.txt").write_text("walk\tV;PST\n")
    words = "predict", "weights=inflection-english", "input=verbs.txt"
    if "walked" not in (answer := run(scatterzoo, *words, cwd=work)):
        sys.exit(f"The shipped weights gave {answer!r}.")


def main() -> None:
    tracked = run("git", "ls-files", "-z", cwd=ROOT).rstrip("\0").split("\0")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        wheel = build(scratch, tracked)
        compare(wheel, tracked)
        use(install(wheel, scratch), scratch)
    print("The wheel is whole, trains and predicts.")


if __name__ == "__main__":
    main()
