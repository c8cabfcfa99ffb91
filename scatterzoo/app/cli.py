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

WEIGHTS is a run folder, a .safetensors file, a checkpoint or the name of a shipped model.

  -m, --multirun      train once for each combination of values, as in seed=0,1,2
  --config-dir DIR    look for configs in DIR too
  --cfg               print the whole config of a training run, and stop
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
_FLAGS = ("--multirun", "--config-dir", "--cfg", "--help", "--version")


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
    except (UserError, OSError) as error:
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
    if "--version" in argv:
        print(f"scatterzoo {__version__}")
        return
    if {"-h", "--help"} & set(argv) or not (argv or default):
        print(HELP)
        return
    request = _parse(argv, config_dir)
    command = default
    if request.words and (request.words[0] in _COMMANDS or not default):
        command = request.words.pop(0)
    if command not in _COMMANDS:
        raise UserError(f"{command} is not a command. {nearest(command, _COMMANDS)}")
    if command != "train" and (request.multirun or request.show_config):
        raise UserError(f"--multirun and --cfg go with train, not with {command}.")
    with tidy_warnings():
        importlib.import_module(f"scatterzoo.app.{_COMMANDS[command]}").command(request)


def _parse(argv: Sequence[str], config_dir: str | os.PathLike[str] | None) -> Request:
    request = Request(config_dirs=[Path(config_dir).absolute()] if config_dir else [])
    arguments = iter(argv)
    for argument in arguments:
        flag, _, value = argument.partition("=")
        if flag in ("-m", "--multirun"):
            request.multirun = True
        elif flag == "--cfg":
            request.show_config = True
        elif flag in ("-cd", "--config-dir"):
            folder = value or next(arguments, "")
            if not folder or not Path(folder).is_dir():
                raise UserError(f"--config-dir needs a folder of configs, got {folder!r}.")
            request.config_dirs.append(Path(folder).absolute())
        elif argument.startswith("-"):
            raise UserError(
                f"There is no flag {flag}. Settings are written KEY=VALUE, without dashes. "
                f"The flags are {', '.join(_FLAGS)}."
            )
        elif not (argument == "job" and request.show_config):  # Hydra's habit: --cfg job.
            request.words.append(argument)
    return request
