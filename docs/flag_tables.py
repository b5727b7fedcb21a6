"""The directive ``.. flags:: COMMAND``: a table of a command's flags, from its parser."""

import argparse
import importlib

from docutils import nodes
from sphinx.util.docutils import SphinxDirective

from chainer_mgpu.tasks.choosing import TASKS


def parsers_of(command):
    """By task, since ``train`` has a parser for each."""
    if command == "train":
        return {task: module.make_parser() for task, module in TASKS.items()}
    parser = argparse.ArgumentParser()
    importlib.import_module(f"chainer_mgpu.cli.{command.replace('-', '_')}").add_arguments(parser)
    return {"": parser}


def rows_of(command):
    """Pairs of a flag and its meaning. One that the tasks do not share names its task."""
    parsers = parsers_of(command)
    tasks_by_row = {}
    for task, parser in parsers.items():
        formatter = parser._get_formatter()
        for action in parser._actions:
            if action.dest == "help" or action.help == argparse.SUPPRESS:
                continue
            meaning = formatter._expand_help(action) if action.help else ""
            row = formatter._format_action_invocation(action), meaning
            tasks_by_row.setdefault(row, []).append(task)
    for (flag, meaning), tasks in tasks_by_row.items():
        is_shared = len(tasks) == len(parsers)
        yield flag, meaning if is_shared else f"To {tasks[0]}: {meaning}"


class Flags(SphinxDirective):
    required_arguments = 1

    def run(self):
        body = nodes.tbody()
        for flag, meaning in rows_of(self.arguments[0]):
            cells = nodes.paragraph("", "", nodes.literal(text=flag)), nodes.paragraph(text=meaning)
            body += nodes.row("", *(nodes.entry("", cell) for cell in cells))
        columns = nodes.colspec(colwidth=2), nodes.colspec(colwidth=3)
        return [nodes.table("", nodes.tgroup("", *columns, body, cols=2))]


def setup(app):
    app.add_directive("flags", Flags)
