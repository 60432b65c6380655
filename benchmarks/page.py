"""The tables of a Markdown page, each between a line with its suite's name and an end line."""

_START, _END = "<!-- {} -->\n", "<!-- end -->\n"

BY_XLA = " (by XLA)"  # This follows a time that does not count as ours.


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def has_table(page: str, name: str) -> bool:
    return _END in page.partition(_START.format(name))[2]


def replace_table(page: str, name: str, text: str) -> str:
    before, _, after = _split(page, name)
    return before + text + after


def read_table(page: str, name: str) -> list[list[str]]:
    """The cells of the heading and of each row."""
    lines = [line.strip() for line in _split(page, name)[1].splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line[1:-1].split("|")] for line in lines[:1] + lines[2:]]


def _split(page: str, name: str) -> tuple[str, str, str]:
    if not has_table(page, name):
        raise ValueError(f"The page needs the lines {_START.format(name)!r} and {_END!r}.")
    before, start, rest = page.partition(_START.format(name))
    table, end, after = rest.partition(_END)
    return before + start, table, end + after
