"""Without a GPU, a test with many combinations of parameters runs every other one.

They alternate as a chessboard's squares do. So every value of each parameter still runs, and with
three parameters or more, every pair of values.
"""

import collections

_MANY_CASES = 6


def thinned(items):
    """Those that run."""
    cases = collections.defaultdict(list)
    for item in (x for x in items if hasattr(x, "callspec")):
        cases[item.parent, item.originalname].append(item)
    left_out = {x for own in cases.values() if len(own) >= _MANY_CASES for x in _black(own)}
    return [item for item in items if item not in left_out]


def _black(cases):
    # A case has one id for each `parametrize`, however many arguments that sets.
    ids = [case.callspec._idlist for case in cases]
    axes = [list(dict.fromkeys(axis)) for axis in zip(*ids, strict=True)]
    if sum(len(axis) > 1 for axis in axes) < 2:
        return []
    places = (sum(map(list.index, axes, own)) for own in ids)
    return [case for case, place in zip(cases, places, strict=True) if place % 2]
