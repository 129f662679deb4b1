"""IQ4_NL: as Q4_0, but its sixteen levels lie closer together near zero."""

from dataclasses import replace

from castiron.formats import q4_0
from castiron.formats.base import Group
from castiron.ir.formula import Expr, look_up

_LEVELS = bytes(128 + each for each in (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))


def _unpack(*operands: Expr) -> Group:
    group = q4_0.unpack(*operands)
    return group._replace(words=[look_up(word, _LEVELS) for word in group.words])


FORMAT = replace(q4_0.FORMAT, name="iq4_nl", bits=8, zero=128, unpack=_unpack, encode=None)
