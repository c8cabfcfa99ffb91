"""``scatterzoo reproduce``: train what a results table has no record of, and print the table."""

import glob
import hashlib
import itertools
import json
import platform
import re
import subprocess
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from scatterzoo import __version__
from scatterzoo.app import config, results
from scatterzoo.app.folder import RunFolder, check_writable
from scatterzoo.app.overrides import choose, refuse_unknown
from scatterzoo.app.request import Request
from scatterzoo.app.terminal import say
from scatterzoo.core.errors import UserError, nearest
from scatterzoo.core.files import atomic_write, write_json
from scatterzoo.core.overwriting import refuse_overwrite
from scatterzoo.core.settings import Count, UserPath, check, names
from scatterzoo.core.streams import standard_output

_MACHINE = ("data_dir", "cache_dir", "threads", "workers", "trainer.accelerator", "trainer.devices")
_CODE = ("scatterzoo", "models", "data", "configs")  # A new record or page changes no result.


@dataclass(frozen=True)
class _Options:
    seeds: Count = 1
    rows: str | None = None
    run: bool = True
    force: bool = False
    run_dir: UserPath = Path("runs/reproduce")
    results_dir: UserPath = Path("results")
    update: UserPath | None = None


def command(request: Request) -> None:
    if not request.words or "=" in request.words[0]:
        raise UserError(f"reproduce needs a table: {', '.join(sorted(request.choices('table')))}.")
    name = request.words.pop(0)
    table = results.read_table(choose(request, "table", name))
    pairs = request.pairs()
    machine = [f"{key}={pairs.pop(key)}" for key in _MACHINE if key in pairs]
    varied = {key for row in table.rows.values() for key in row.over}
    only = {key: _listed(pairs.pop(key)) for key in varied if key in pairs}
    for key, values in only.items():
        offered = {str(value) for row in table.rows.values() for value in row.over.get(key, ())}
        for value in set(values) - offered:
            raise UserError(f"The table has no run with {key}={value}. {nearest(value, offered)}")
    refuse_unknown(pairs, [*names(_Options), *_MACHINE, *varied])
    options = _Options(**check(_Options, pairs))
    if options.force and not options.run:
        raise UserError("force=true trains again, and run=false forbids that. Drop one.")
    wanted = {table.source(row) for row in (_listed(options.rows) if options.rows else table.rows)}
    if options.update:
        refuse_overwrite(options.update, "update")
        check_writable(options.update, "update")
        _pasted(options.update, name, "")

    records: dict[str, list[list[results.Record]]] = {}
    origins: list[str] = []
    for key, row in table.rows.items():
        for seed in range(0 if row.like else options.seeds):
            found = []
            for variant in row.variants():
                overrides = [*row.overrides, *(f"{k}={v}" for k, v in variant.items())]
                words = [*overrides, f"seed={seed}", *machine]
                settings = config.compose(Request(words, request.config_dirs))
                run = Path(name, "-".join([key, *variant.values(), f"seed{seed}"]))
                path = options.results_dir / f"{run}.json"
                record = results.read_record(path, settings)
                chosen = key in wanted and all(v in only.get(k, [v]) for k, v in variant.items())
                if chosen and options.run and (record is None or options.force):
                    check_writable(path, "results_dir")
                    folder = _folder(options.run_dir / run, results.recipe(settings), options.force)
                    record = _run(settings, overrides, folder)
                    write_json(path, record)
                    origins.append(f"{run.name}: trained now, and recorded in {path}")
                elif record:
                    origins.append(f"{run.name}: read from {path}{_origin(record)}")
                found += [record] if record else []
            records.setdefault(key, []).append(found)

    text = results.markdown(table, records)
    if options.update:
        page = _pasted(options.update, name, text)
        with atomic_write(options.update) as partial:
            partial.write_text(page, "utf-8")
    print(text, file=standard_output())
    say("\n".join(origins))
    if not options.force and any(": read from " in line for line in origins):
        say("force=true trains again in place of reading a record.")
    if not options.results_dir.is_dir():
        say(
            f"There is no folder {options.results_dir} to read records from. The project's own are "
            "in its clone: run this there, or give results_dir=CLONE/results."
        )


def _listed(text: str) -> list[str]:
    """The items of ``a,b`` or ``[a, b]``."""
    return [item.strip() for item in text.strip("[]").split(",")]


def _origin(record: results.Record) -> str:
    commit, changed, _ = (record.get("commit") or "").partition(results.DIRTY)
    return f", made at commit {commit}{' with uncommitted changes' * bool(changed)}" * bool(commit)


def _folder(stem: Path, recipe: config.Config, again: bool) -> RunFolder:
    """The folder of a run of this recipe that can be taken up, or else a new one."""
    for path in sorted(stem.parent.glob(f"{glob.escape(stem.name)}-????????*/config.yaml"))[::-1]:
        earlier = RunFolder(path.parent.absolute())  # A new setting changes the digest.
        finished = again and earlier.metrics.exists()
        if not finished and results.recipe(earlier.read_config()) == recipe:
            return earlier
    digest = hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()[:8]
    paths = (Path(f"{stem}-{digest}{f'-{n}' * (n > 1)}") for n in itertools.count(1))
    return RunFolder(next(path for path in paths if not (path / "config.yaml").exists()).absolute())


def _run(settings: config.Config, overrides: list[str], folder: RunFolder) -> results.Record:
    from scatterzoo.app.training import train

    commit = current_commit()
    say(f"Running {' '.join(overrides)} seed={settings['seed']}")
    run = train({**settings, "run_dir": str(folder.path)}, resume=folder.config.exists())
    return new_record(settings, overrides, commit, run.hardware, run.metrics)


def new_record(
    settings: config.Config,
    overrides: list[str],
    commit: str | None,
    hardware: str,
    metrics: dict[str, float],
) -> results.Record:
    return {
        "overrides": overrides,
        "seed": settings["seed"],
        "commit": commit,
        "versions": {
            "scatterzoo": __version__,
            "python": platform.python_version(),
            **{package: version(package) for package in ("torch", "pytorch-lightning")},
        },
        "hardware": hardware,
        "metrics": metrics,
        "recipe": results.recipe(settings),
    }


def current_commit(root: Path = Path(__file__).parents[2]) -> str | None:
    """The checkout's commit, marked if the code differs from it. None for an installed package."""

    def git(*words: str) -> str:
        return subprocess.check_output(["git", "-C", root, *words], text=True).strip()

    if not (root / ".git").exists():
        return None
    try:
        changed = git("status", "--porcelain", "--", *_CODE)
        return git("rev-parse", "--short", "HEAD") + results.DIRTY * bool(changed)
    except (OSError, subprocess.CalledProcessError):
        return None


def _pasted(page: Path, name: str, text: str) -> str:
    start, end = f"<!-- table: {name} -->", "<!-- /table -->"
    pattern = f"{re.escape(start)}.*?{end}"
    updated, count = re.subn(
        pattern, lambda _: f"{start}\n{text}\n{end}", page.read_text("utf-8"), flags=re.DOTALL
    )
    if not count:
        raise UserError(f"{page} has no place for the table. Add the lines {start} and {end}.")
    return updated
