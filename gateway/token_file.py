"""Reads a gateway's tokens: one alone on a line, or YAML that gives tenants their own.

An error gives a line number and never quotes the file, because a typing mistake can put a secret
token anywhere, even where a name belongs.
"""

import logging
from collections.abc import Iterator
from pathlib import Path

import yaml

from ..core.errors import ConfigError
from ..core.names import NAME_RULE, is_safe_name
from ..repository.text_files import encoding_of, open_text

log = logging.getLogger(__name__)

_FORMS = (
    "it must hold a token as one line of ASCII, or else YAML: `operator: TOKEN`, and `tenants:` "
    "with an indented `NAME: TOKEN` for each"
)
#: YAML's spellings of null, which `BaseLoader` leaves as text.
_NULLS = ("", "~", "null", "Null", "NULL")


class _TokenFault(Exception):
    def __init__(self, node: yaml.Node, problem: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {problem}")


def read_tokens(path: Path) -> dict[str, str]:
    with open_text(path, encoding_of(path)) as file:
        return parse_tokens(file.read(), str(path))


def parse_tokens(text: str, source: str) -> dict[str, str]:
    """Maps each token to its tenant, or to "" for the operator's. Raises `ConfigError`."""
    if _is_token(token := text.strip()):
        if ": " in token or token.startswith("{"):
            log.warning("%s has one line, all of which is taken as the operator's token", source)
        return {token: ""}
    try:
        document = yaml.compose(text.replace("\N{NO-BREAK SPACE}", " "), yaml.BaseLoader)
        tokens = _tokens_in(document) if isinstance(document, yaml.MappingNode) else {}
    except _TokenFault as fault:
        raise ConfigError(f"{source}, {fault}") from None
    except (yaml.YAMLError, RecursionError) as error:  # YAML's message would quote the line.
        mark = getattr(error, "problem_mark", None)
        place = f"{source}, line {mark.line + 1}" if mark else source
        raise ConfigError(
            f"{place}: this is not YAML; indent with spaces, and put tokens in quotes; {_FORMS}"
        ) from None
    if not tokens:  # An empty secret is a slip in a deployment, and must not leave a gateway open.
        raise ConfigError(f"{source} has no token; {_FORMS}")
    return tokens


def _tokens_in(document: yaml.MappingNode) -> dict[str, str]:
    tokens: dict[str, str] = {}
    for tenant, given in _holders(document):
        # An empty list is passed on as it is, so that `_token` reports the missing token.
        is_list = isinstance(given, yaml.SequenceNode) and given.value
        for node in given.value if is_list else [given]:
            if tokens.setdefault(_token(node), tenant) != tenant:
                raise _TokenFault(node, "this token is also given to someone else")
    return tokens


def _holders(document: yaml.MappingNode) -> Iterator[tuple[str, yaml.Node]]:
    """Each tenant's name, or "" for the operator, with the node that has its token or tokens."""
    for key, section in _members(document):
        if key.value == "operator":
            yield "", section
        elif key.value != "tenants":
            raise _TokenFault(key, f"this is neither `operator` nor `tenants`; {_FORMS}")
        elif not isinstance(section, yaml.MappingNode):
            raise _TokenFault(section, "`tenants` needs an indented `NAME: TOKEN` for each tenant")
        else:
            for name, given in _members(section):
                if not is_safe_name(name.value):
                    raise _TokenFault(name, f"this cannot name a tenant; {NAME_RULE}")
                yield name.value, given


def _members(mapping: yaml.MappingNode) -> Iterator[tuple[yaml.Node, yaml.Node]]:
    seen: set[str] = set()
    for key, value in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _TokenFault(key, "a name must come before the colon")
        if key.value in seen:
            raise _TokenFault(key, "this name is given twice; for two tokens, write [OLD, NEW]")
        seen.add(key.value)
        yield key, value


def _token(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode) or node.value.strip() in _NULLS:
        raise _TokenFault(node, "a token is missing; quote one that starts with punctuation")
    token: str = node.value.strip()
    if not _is_token(token):
        raise _TokenFault(node, "a token must be one line of ASCII")
    if " " in token and not node.style:  # YAML joins a line that is indented too far to the last.
        raise _TokenFault(node, "a token that has a space must be in quotes")
    return token


def _is_token(text: str) -> bool:
    return bool(text) and text.isascii() and text.isprintable()
