"""The original's option parser, over the flag syntax of the command `convnet`."""

import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from getopt import getopt
from typing import Any, ClassVar

from cudaconvnet.options import flags, kinds
from cudaconvnet.options.settings import FLAGS, Flag, Options
from cudaconvnet.outputs import log_lines
from cudaconvnet.runs.checkpoint import Checkpoint
from cudaconvnet.support.errors import ConvnetError
from cudaconvnet.support.pickles import StandIn

__all__ = ["Option", "OptionException", "OptionExpression", "OptionMissingException", "OptionsParser"]
__all__ += ["BooleanOptionParser", "FloatOptionParser", "IntegerOptionParser", "ListOptionParser"]
__all__ += ["OptionParser", "RangeOptionParser", "StringOptionParser"]
__all__ += ["TERM_BOLD_END", "TERM_BOLD_START", "getopt", "os", "re", "sys"]

TERM_BOLD_START, TERM_BOLD_END = "\033[1m", "\033[0m"


class OptionException(ConvnetError):
    pass


class OptionMissingException(OptionException):
    pass


class OptionParser:
    """A kind of value. Scripts pass the class itself, not an instance."""

    _type: ClassVar[Any] = str
    _name: ClassVar[str] = "string"

    @classmethod
    def parse(cls, value: Any) -> Any:
        try:
            return cls._read(value)
        except (TypeError, ValueError):
            raise OptionException(f"expected a value of type {cls._name}, found {value!r}") from None

    @classmethod
    def _read(cls, value: Any) -> Any:
        return cls._type(value)

    @staticmethod
    def to_string(value: Any) -> str:
        return str(value)

    @classmethod
    def get_type_str(cls) -> str:
        return cls._name

    @classmethod
    def is_type(cls, value: object) -> bool:
        return isinstance(value, cls._type)


class StringOptionParser(OptionParser):
    pass


class IntegerOptionParser(OptionParser):
    _type, _name = int, "int"


class FloatOptionParser(OptionParser):
    _type, _name = float, "float"


class BooleanOptionParser(OptionParser):
    _type, _name = int, "0/1"

    @classmethod
    def _read(cls, value: Any) -> int:
        return int(kinds.BOOLEAN.read(value))


class RangeOptionParser(OptionParser):
    _type, _name = list, "int[-int]"

    @classmethod
    def _read(cls, value: Any) -> list[int]:
        return list(kinds.RANGE.read(str(value)))

    @staticmethod
    def to_string(value: Any) -> str:
        return kinds.RANGE.write(value)


class ListOptionParser:
    """Any number of values of one parser, or one value for each of a list of parsers."""

    def __init__(self, parsers: Any, sepchar: str = ",") -> None:
        self.parsers, self.sepchar = parsers, sepchar

    def _each(self, count: int) -> list[Any]:
        if not isinstance(self.parsers, list):
            return [self.parsers] * count
        if count != len(self.parsers):
            raise OptionException(f"expected {len(self.parsers)} values, found {count}")
        return self.parsers

    def parse(self, value: str) -> list[Any]:
        parts = value.split(self.sepchar) if value else []
        return [parser.parse(part) for parser, part in zip(self._each(len(parts)), parts, strict=True)]

    def to_string(self, value: Sequence[Any]) -> str:
        pairs = zip(self._each(len(value)), value, strict=True) if value else ()
        return self.sepchar.join(parser.to_string(item) for parser, item in pairs)

    def get_type_str(self) -> str:
        if isinstance(self.parsers, list):
            return self.sepchar.join(parser.get_type_str() for parser in self.parsers)
        return f"{self.parsers.get_type_str()}{self.sepchar}..."

    @staticmethod
    def is_type(value: object) -> bool:
        return isinstance(value, list)


class OptionExpression:
    """A default that a script computes from other options. One that comes from a file is never evaluated."""

    def __init__(self, expr: str) -> None:
        self.expr = expr

    def evaluate(self, options: Mapping[str, "Option"]) -> Any:
        try:
            return eval(self.expr, {name: option.value for name, option in options.items()})
        except Exception as error:
            raise OptionException(f"cannot evaluate the default {self.expr!r}: {error}") from error


@dataclass(eq=False)
class Option:
    letter: str
    name: str
    desc: str
    parser: Any
    set_once: bool = False
    default: Any = None
    excuses: Sequence[str] = ()  # or "all"
    requires: Sequence[str] = ()
    save: bool = True

    def __post_init__(self) -> None:
        self.prefixed_letter = ("-" if len(self.letter) == 1 else "--") + self.letter
        self.excuses = self.excuses if isinstance(self.excuses, str) else list(self.excuses)
        self.requires, self.value, self.value_given = list(self.requires), self.default, False

    def set_value(self, value: Any, parse: bool = True) -> None:
        try:
            self.value = self.parser.parse(value) if parse else value
        except (OptionException, ValueError) as error:
            raise OptionException(f"{self.prefixed_letter}: {error}") from error
        self.value_given = True

    def set_default(self) -> None:
        if not self.value_given:
            self.value = self.default

    def get_str_value(self, get_default_str: bool = False) -> str:
        value = self.default if get_default_str else self.value
        if isinstance(value, OptionExpression):
            return value.expr
        return "" if value is None else str(self.parser.to_string(value))


class OptionsParser:
    EXCLUDE_ALL = EXCUSE_ALL = "all"
    SORT_LETTER, SORT_DESC, SORT_EXPR_LAST = 1, 2, 3

    def __init__(self) -> None:
        self.options: dict[str, Option] = {}
        # Flags that the original lacked stay out of `options`, so that they never collide with a script's.
        self._newer_names: list[str] = []
        self._newer_values: dict[str, Any] = {}
        self._later_names: set[str] = set()  # of `options`, those that leave their prefixes to the others
        self._stated: set[str] = set()  # of `options`, by this command or script and not by a checkpoint
        self._origin: Checkpoint | None = None  # what a classic checkpoint dict has no place for

    def __getstate__(self) -> dict[str, Any]:
        return {"options": self.options}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        OptionsParser.__init__(self)
        self.options = state["options"]

    def add_option(self, letter: str, name: str, parser: Any, desc: str, *traits: Any, **named: Any) -> None:
        """The other arguments are the other fields of `Option`."""
        option = Option(letter, name, desc, parser, *traits, **named)
        for other in self.options.values():
            if other.name == name or other.letter == letter:
                raise OptionException(f"the option {name!r} ({option.prefixed_letter}) is there already")
        self.options[name] = option

    def delete_option(self, name: str) -> None:
        self.options.pop(name, None)

    def get_value(self, name: str) -> Any:
        if name not in self.options and name in FLAGS and FLAGS[name].version_2:
            stored = self._origin.options if self._origin else Options()
            return self._newer_values.get(name, getattr(stored, name))
        return self.options[name].value

    def set_value(self, name: str, value: Any, parse: bool = True) -> None:
        flag = FLAGS.get(name)
        if name in self.options or flag is None or flag.classic:
            self.options[name].set_value(value, parse)
            self._stated.add(name)
        else:
            self._newer_values |= flags.parse([f"{flag.flag}={value}"])

    def get_options_list(self, sort_order: int = SORT_LETTER) -> list[Option]:
        keys: dict[int, Callable[[Option], Any]] = {
            self.SORT_LETTER: lambda option: option.letter,
            self.SORT_DESC: lambda option: option.desc,
            self.SORT_EXPR_LAST: lambda option: isinstance(option.default, OptionExpression),
        }
        return sorted(self.options.values(), key=keys[sort_order])

    def parse(self, eval_expr_defaults: bool = False) -> dict[str, Option]:
        """Reads `sys.argv`."""
        table = self._flags()
        taken = {flag.flag for flag in table}
        if flags.wants_help([word for word in sys.argv[1:] if word not in taken]):
            self.print_usage()
            sys.exit(0)
        try:
            given = flags.parse(sys.argv[1:], table)
        except ConvnetError as error:
            raise OptionException(str(error)) from error
        for name, value in given.items():
            if name in self.options:
                self.set_value(name, value)
            else:
                self._newer_values[name.removeprefix("newer ")] = value
        for option in self.options.values():
            option.set_default()
        self._require_missing()
        if eval_expr_defaults:
            self.eval_expr_defaults()
        return self.options

    def _flag(self, name: str) -> Flag:
        option, later = self.options[name], name in self._later_names
        alias = FLAGS[name].alias if name in FLAGS else ""
        # The option's own parser reads the text later.
        kind = kinds.Kind(option.parser.get_type_str().upper(), option.desc, str)
        default, required = option.get_str_value(get_default_str=True), option.default is None
        traits: dict[str, Any] = {"classic": not later, "version_2": later, "required": required}
        return Flag(name, default, option.prefixed_letter, kind, option.desc, alias=alias, **traits)

    def _flags(self) -> list[Flag]:
        own = list(map(self._flag, self.options))
        taken, newer = {flag.flag for flag in own}, (FLAGS[name] for name in self._newer_names)
        return own + [replace(flag, name=f"newer {flag.name}") for flag in newer if flag.flag not in taken]

    def _require_missing(self) -> None:
        given = [option for option in self.options.values() if option.value_given]
        for option in given:
            for needed in (self.options[name] for name in option.requires if name in self.options):
                if not needed.value_given:
                    raise OptionMissingException(f"{option.prefixed_letter} needs {needed.prefixed_letter}")
        if "save_file_override" in self._newer_values and "save_path" in self.options:
            self.options["save_path"].default = self.options["save_path"].default or ""
            self.options["save_path"].set_default()
        missing = [
            option.prefixed_letter
            for name, option in self.options.items()
            if option.default is None and not option.value_given
            if not any(other.excuses == self.EXCLUDE_ALL or name in other.excuses for other in given)
        ]
        if missing:
            raise OptionMissingException(f"the command needs {', '.join(missing)}; see --help")

    def merge_from(self, other: "OptionsParser") -> None:
        """Takes the values that `other` was given, and the options that this parser lacks."""
        for name, option in other.options.items():
            mine = self.options.setdefault(name, option)
            if mine is option:
                continue
            # A checkpoint holds only the value of a script's option.
            mine.parser, mine.desc, mine.save = option.parser, option.desc, option.save
            # A definition may have another name, for it is compared by the net that it describes.
            is_fixed = (option.set_once or mine.set_once) and name != "layer_def"
            if option.value_given and is_fixed and option.value != mine.value:
                raise OptionException(
                    f"{option.prefixed_letter} cannot change when a run is resumed; it is {mine.value}"
                )
            if option.value_given:
                mine.set_value(option.value, parse=False)
        self._newer_values |= other._newer_values
        self._stated |= other._stated
        if self._origin and self._origin.net.dialect == 2:
            for name in other._newer_values.keys() & self.options.keys():
                if FLAGS[name].version_2:
                    self.options[name].set_value(other._newer_values[name], parse=False)

    def eval_expr_defaults(self) -> None:
        for option in self.options.values():
            if isinstance(option.value, OptionExpression):
                option.value = option.value.evaluate(self.options)

    def print_values(self) -> None:
        rows = {
            option.desc: option.get_str_value() + ("" if option.value_given else " [DEFAULT]")
            for option in self.options.values()
        }
        for name in self._newer_values.keys() - {"seed"}:
            rows[FLAGS[name].help] = FLAGS[name].kind.write(self._newer_values[name])
        print(log_lines.format_settings(rows))

    def print_usage(self, print_constraints: bool = False) -> None:
        table = flags.describe(self._flags())
        print(f"usage: {os.path.basename(sys.argv[0])} [FLAGS]\n\nFlags, with [defaults]:\n{table}")


# Pickles name them as cuda-convnet2's do, which no user's `options.py` can come between.
_KINDS: list[type] = [OptionParser, *OptionParser.__subclasses__()]
for _kind in [Option, OptionExpression, OptionsParser, ListOptionParser, *_KINDS]:
    _kind.__module__ = "python_util.options"


def _revived(stored: Any) -> Any:
    """The working object for what was read in place of one of this module's."""
    if isinstance(stored, list):
        return list(map(_revived, stored))
    if isinstance(stored, type):
        return next((kind for kind in _KINDS if kind.__name__ == stored.__name__), StringOptionParser)
    match type(stored).__name__:
        case "ListOptionParser":
            return ListOptionParser(_revived(stored.parsers), stored.sepchar)
        case "OptionsParser":
            parser = OptionsParser()
            parser.options = {name: _revived(option) for name, option in stored.options.items()}
            return parser
        case "Option":
            option = Option(stored.letter, stored.name, stored.desc, _revived(stored.parser))
            for name in ("set_once", "excuses", "requires", "save", "default", "value", "value_given"):
                value = vars(stored).get(name, getattr(option, name))
                setattr(option, name, None if isinstance(value, StandIn) else value)
            # Only the user may name a provider's module, never a file.
            option.value_given &= not (option.name == "dp_type" and ":" in str(option.value))
            return option
    return stored
