"""Without a GPU, a test with many combinations of parameters runs only some of them.

They lie on every second or third diagonal of the grid. Every value of each parameter still runs.
"""

import collections

_SOME_CASES, _MANY_CASES = 4, 12


def thinned(items):
    """Those that run."""
    cases = collections.defaultdict(list)
    for item in (x for x in items if hasattr(x, "callspec")):
        cases[item.parent, item.originalname].append(item)
    left_out = {x for own in cases.values() if len(own) >= _SOME_CASES for x in _left_out(own)}
    return [item for item in items if item not in left_out]


def _left_out(cases):
    # A case has one id for each `parametrize`, however many arguments that sets.
    ids = {case: case.callspec._idlist for case in cases}
    axes = [list(dict.fromkeys(axis)) for axis in zip(*ids.values(), strict=True)]
    if sum(len(axis) > 1 for axis in axes) < 2:
        return
    stride, seen = 2 + (len(cases) >= _MANY_CASES), set()
    diagonals = {case: sum(map(list.index, axes, own)) % stride for case, own in ids.items()}
    for case in sorted(cases, key=diagonals.get):
        if diagonals[case] and seen.issuperset(enumerate(ids[case])):
            yield case
        seen.update(enumerate(ids[case]))
