"""The settings' docstrings, which are read from the source only when they are to be shown.

pydantic can do that too, but it would as each class is defined, and so in every process that reads a config.
"""

import ast
import copy
import inspect
import textwrap
from functools import cache
from itertools import pairwise

from pydantic.fields import FieldInfo

from pipeline.config.section import Section


def documented_fields(section: type[Section]) -> dict[str, FieldInfo]:
    """Returns a section's fields, each with its docstring as its description unless it has one."""
    fields = {name: copy.copy(field) for name, field in section.model_fields.items()}
    for name, field in fields.items():
        owner = next(base for base in section.__mro__ if name in inspect.get_annotations(base))
        field.description = field.description or _docstrings(owner).get(name)
    return fields


@cache
def _docstrings(owner: type) -> dict[str, str]:
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(owner))).body[0]
    except (OSError, TypeError, SyntaxError):  # A plug-in may come without its source.
        return {}
    found = {}
    for pair in pairwise(ast.iter_child_nodes(definition)):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(docstring))):
                found[name] = docstring
    return found
