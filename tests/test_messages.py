"""An installed package has no docs, examples or run.py, so no message may point there."""

import ast
import re

from tests.test_imports import modules_of


def messages_in(source):
    tree = ast.parse(source)
    docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
        if is_text and id(node) not in docstrings:
            yield node.value


def test_no_message_points_into_the_clone():
    found = []
    for module, path in modules_of("chainer_mgpu"):
        for text in messages_in(path.read_text(encoding="utf-8")):
            if re.search(
                r"\b(docs|examples)[/\\]|\b(train|eval|predict|run)\.py|-m chainer_mgpu", text
            ):
                found.append((module, text))
    assert found == []
