"""The text that a language model reads."""

from pydoc_data.topics import topics

from narrowlab.bench.parameters.prompts import file_in, lines_of

__all__ = ["file_in", "lines_of", "manual"]

TOPICS = ("execmodel", "objects", "types", "exceptions", "attribute-access", "compound")


def manual() -> list[str]:
    """English prose that every Python has. Its lines are wrapped, so each topic becomes one."""
    return [" ".join(topics[name].split()) for name in TOPICS]
