import re

import click
import pytest

from onnxq.cli import main
from onnxq.cli.help import GROUPS
from tests.helpers import cli


def flags_by_heading(name):
    """The long flags that a command's help lists, under each heading."""
    sections = {}
    for heading, body in re.findall(r"^(\w[\w ]*):\n((?:  .*\n)+)", cli(name, "--help"), re.MULTILINE):
        sections[heading] = re.findall(r"^  (?:-\w, )?(--[\w-]+)", body, re.MULTILINE)
    return sections


def flags_of(command):
    return [max(option.opts, key=len) for option in command.params if isinstance(option, click.Option)]


@pytest.mark.parametrize("name", main.commands)
def test_help_lists_every_option_once(name):
    listed = [flag for flags in flags_by_heading(name).values() for flag in flags]
    assert sorted(listed) == sorted([*flags_of(main.commands[name]), "--help"])


@pytest.mark.parametrize("name", main.commands)
def test_no_list_of_options_is_long(name):
    assert max(map(len, flags_by_heading(name).values())) <= 10


def test_the_common_options_come_first():
    heading, flags = next(iter(flags_by_heading("quantize").items()))
    assert heading == "Common options"
    assert " ".join(flags) == "--output --data --recipe --target --format --json --html --verbose --help"


def test_groups_name_only_real_flags_and_each_once():
    grouped = [flag for flags in GROUPS.values() for flag in flags.split()]
    assert len(grouped) == len(set(grouped))
    assert set(grouped) <= {flag for command in main.commands.values() for flag in flags_of(command)}
