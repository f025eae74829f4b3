"""Parses the command line and calls one function per command."""

import argparse
import importlib
import logging
import os
import shutil
import sys
import textwrap
import typing
from typing import Any, NoReturn

from mlm_recipe import __version__
from mlm_recipe.config.loading import KEY_TYPES, bundled_recipes, check_key, load_recipe
from mlm_recipe.config.recipe import OPTIONS
from mlm_recipe.config.trainer_keys import PASSED_ON
from mlm_recipe.config.values import without_none
from mlm_recipe.messages import RecipeError, Stopped, describe_error, log

COMMANDS = {
    "train": "Prepare the corpus, pretrain, evaluate and save. Run it again to resume.",
    "prepare": "Only tokenise the corpus into the cache, and say what it is like.",
    "tokenizer": "Only train a tokenizer, and save it in output_dir.",
    "preview": "Show the first training rows, as the model will see them.",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise RecipeError(f"{message}. See '{self.prog} --help'.")


class HelpFormatter(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=36)


def build_parser() -> Parser:
    parser = Parser(prog="mlm-recipe", description="Pretrain a text encoder on your own text.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    passed_on = f"These TrainingArguments are also passed on: {', '.join(PASSED_ON)}."
    for name, purpose in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=purpose,
            description=f"{purpose}\nEvery recipe key is also a flag, and a flag beats the file.",
            epilog=textwrap.fill(passed_on, shutil.get_terminal_size().columns - 2),
            usage="%(prog)s [RECIPE] [--KEY VALUE ...]",
            prog=f"mlm-recipe {name}",
            formatter_class=HelpFormatter,
            allow_abbrev=False,
        )
        recipe_help = f"A YAML file, or one of: {', '.join(bundled_recipes())}."
        command.add_argument("recipe", nargs="?", metavar="RECIPE", help=recipe_help)
        command.add_argument("--json", dest="as_json", action="store_true", help="Print only JSON.")
        if name == "preview":
            command.add_argument("--rows", type=int, default=4, metavar="N", help="Rows to show. [4]")
        _add_recipe_flags(command)
    return parser


def _add_recipe_flags(command: argparse.ArgumentParser) -> None:
    group: Any = command
    for key, annotation in KEY_TYPES.items():
        kind = without_none(annotation)
        origin = typing.get_origin(kind) or kind
        settings: dict[str, Any] = {"metavar": {int: "N", float: "X", dict: "MAP"}.get(origin, "NAME")}
        if origin is bool:
            settings = {"metavar": "BOOL", "nargs": "?", "const": "true"}
        if origin is list:
            settings = {
                "metavar": "PATH" if key.endswith("files") else "TEXT",
                "nargs": "+",
                "action": "extend",
            }
        text = argparse.SUPPRESS
        if spec := OPTIONS.get(key):
            if spec.metadata["section"]:
                group = command.add_argument_group(spec.metadata["section"])
            text = spec.metadata["help"]
            if origin is typing.Literal:
                text += f" One of: {', '.join(typing.get_args(kind))}."
            if isinstance(spec.default, str | int | float):
                text += f" [{str(spec.default).lower()}]"
        group.add_argument(f"--{key}", default=argparse.SUPPRESS, help=text, **settings)


def _with_underscores(word: str) -> str:
    name, equals, value = word.partition("=")
    return f"--{name[2:].replace('-', '_')}{equals}{value}" if word.startswith("--") else word


def run(words: list[str]) -> None:
    parser = build_parser()
    parsed, unknown = parser.parse_known_args([_with_underscores(word) for word in words])
    for word in unknown:
        if word.startswith("--"):
            check_key(word[2:].partition("=")[0])
    if unknown:
        parser.error(f"Unexpected argument '{unknown[0]}'")
    arguments = vars(parsed)
    command = arguments.pop("command")
    flags = {key: arguments.pop(key) for key in list(arguments) if key in KEY_TYPES}
    recipe = load_recipe(arguments.pop("recipe"), "tokenizer" if command == "tokenizer" else None, **flags)
    # Imported late, so that help and mistakes in the recipe do not wait for torch.
    module = importlib.import_module(f"mlm_recipe.commands.{command}")
    getattr(module, command)(recipe, **arguments)


class LogFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


def main(words: list[str] | None = None) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(LogFormatter())
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    try:
        run(sys.argv[1:] if words is None else words)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (RecipeError, OSError) as error:
        if not getattr(error, "is_told_elsewhere", False):
            print(f"error: {describe_error(error)}", file=sys.stderr)
        sys.exit(2)
    except Stopped as stop:
        log.info(str(stop))
        sys.exit(128 + stop.signal)
    except KeyboardInterrupt:
        print("\nStopped. Run the same command to go on from what was last saved.", file=sys.stderr)
        sys.exit(130)
