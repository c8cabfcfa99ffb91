"""The command line. Heavy libraries load only once a command needs them."""

import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from scatterzoo import __version__
from scatterzoo.app.request import Request
from scatterzoo.app.terminal import Stopped, complain, describe, say, tidy_warnings
from scatterzoo.core.errors import UserError, nearest
from scatterzoo.core.extras import full_install

HELP = """\
Train, evaluate and use scatterzoo's models. Settings are Hydra overrides, KEY=VALUE.

  scatterzoo train [experiment=NAME] [seed=N] [run_dir=DIR] [trainer.max_steps=N] ...
  scatterzoo train model=copynet|stn|symmetric|keyframes      on generated data, offline
  scatterzoo train resume=RUN_DIR
  scatterzoo train experiment=NAME init_from=WEIGHTS [freeze=PATTERN]
  scatterzoo evaluate weights=WEIGHTS [data.test=FILE] [split=val] [output=FILE]
  scatterzoo predict weights=WEIGHTS input=PATH [output=PATH]
  scatterzoo reproduce TABLE [seeds=N] [rows=A,B] [run=false]
  scatterzoo list                                             experiments, weights and tables
  scatterzoo explain SCRIPT [ARGS]                            why any PyTorch script won't learn

WEIGHTS is a run folder, a .safetensors file, a checkpoint or the name of a shipped model.

  -m, --multirun      train once for each combination of values, as in seed=0,1,2
  --config-dir DIR    look for configs in DIR too
  --cfg [hydra|all]   print the whole config of a training run, and stop
  --info [TOPIC]      print what Hydra composed, and from where
  --version

Set SCATTERZOO_DEBUG=1 to see tracebacks and every library's warnings.\
"""
_COMMANDS = {
    "train": "launch",
    "evaluate": "evaluate",
    "predict": "predict",
    "reproduce": "reproduce",
    "list": "catalog",
}
_FLAGS = ("--multirun", "--config-dir", "--cfg", "--info", "--help", "--version")
_SHOWN = {
    "--cfg": ("job", "hydra", "all"),
    "--info": ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath"),
}


def main(
    argv: Sequence[str] | None = None,
    *,
    default: str | None = None,
    config_dir: str | os.PathLike[str] | None = None,
) -> None:
    """Run the command line, and exit with a message and a non-zero status if it fails.

    Args:
        argv: The arguments; by default, the process's own.
        default: The command to run when the arguments name none.
        config_dir: A folder of further configs, laid out like the package's.
    """
    debug = os.environ.get("SCATTERZOO_DEBUG")
    if not debug:  # PyTorch's C++ side has advice of its own, and reads this when it is imported.
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    try:
        dispatch(sys.argv[1:] if argv is None else argv, default, config_dir)
    except Stopped as stop:
        complain(str(stop))
        sys.exit(stop.status)
    except KeyboardInterrupt:
        say("Interrupted.")
        sys.exit(130)
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (UserError, OSError, ModuleNotFoundError) as error:
        if debug:
            raise
        complain(describe(error))
        sys.exit(2 if isinstance(error, UserError) else 1)


def dispatch(
    argv: Sequence[str],
    default: str | None = None,
    config_dir: str | os.PathLike[str] | None = None,
) -> None:
    """``main``, but errors are raised."""
    if argv and argv[0] == "explain":  # What follows is the script's, even --help.
        from scatterzoo.gradflow._script import main as explain

        if status := explain(argv[1:]):
            sys.exit(status)
        return
    if "--version" in argv:
        print(f"scatterzoo {__version__}")
        return
    if {"-h", "--help"} & set(argv) or not (argv or default):
        print(HELP)
        return
    request = parse(argv, config_dir)
    command = default
    if request.words and (request.words[0] in _COMMANDS or not default):
        command = request.words.pop(0)
    if command == "explain":
        raise UserError("explain comes first: scatterzoo explain SCRIPT [ARGS].")
    if command not in _COMMANDS:
        raise UserError(f"{command} is not a command. {nearest(command, [*_COMMANDS, 'explain'])}")
    if command != "train" and (request.multirun or request.show):
        raise UserError(f"--multirun, --cfg and --info go with train, not with {command}.")
    with tidy_warnings():
        with full_install():
            module = importlib.import_module(f"scatterzoo.app.{_COMMANDS[command]}")
        module.command(request)


def parse(argv: Sequence[str], config_dir: str | os.PathLike[str] | None = None) -> Request:
    request = Request(config_dirs=[Path(config_dir).absolute()] if config_dir else [])
    arguments = iter(argv)
    for argument in arguments:
        flag, _, value = argument.partition("=")
        if flag in ("-m", "--multirun"):
            request.multirun = True
        elif flag in _SHOWN:
            request.show = flag, value or _SHOWN[flag][0]
        elif request.show and argument in _SHOWN[request.show[0]]:
            request.show = request.show[0], argument
        elif flag in ("-cd", "--config-dir"):
            folder = value or next(arguments, "")
            if not folder or not Path(folder).is_dir():
                raise UserError(f"--config-dir needs a folder of configs, got {folder!r}.")
            request.config_dirs.append(Path(folder).absolute())
        elif argument == "--resolve" and "--cfg" in argv:
            pass  # Hydra's habit. The config is always printed resolved.
        elif argument.startswith("-"):
            raise UserError(
                f"There is no flag {flag}. Settings are written KEY=VALUE, without dashes. "
                f"The flags are {', '.join(_FLAGS)}."
            )
        else:
            request.words.append(argument)
    return request
