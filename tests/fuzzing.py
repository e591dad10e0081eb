"""Bad input for parsers: noise, and good input with a little damage, which reaches much further in."""

import msgspec
from hypothesis import strategies as st

_SCALARS = (
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text(max_size=5) | st.binary()
)
_DOCUMENTS = st.recursive(
    _SCALARS, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=4), inner), max_leaves=6
)

DEEPLY_NESTED = b"\x91" * 50_000 + b"\xc0"
"""Valid msgpack that exhausts a recursive decoder's stack."""


@st.composite
def damaged(draw, *samples):
    """One of `samples`, bytes or text, with a few pieces overwritten, inserted or cut out."""
    data = draw(st.sampled_from(samples))
    pieces = st.binary(max_size=3) if isinstance(data, bytes) else st.text(max_size=3)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        data = data[:start] + draw(pieces) + data[start + draw(st.sampled_from([0, 1, 1, 2, 3, len(data)])) :]
    return data


def bad_msgpack(*samples):
    """Damaged samples, noise, and well-formed documents of the wrong shape."""
    return st.one_of(damaged(*samples), damaged(*samples), st.binary(), _DOCUMENTS.map(msgspec.msgpack.encode))


def flipped(data, position, bit=0):
    return data[:position] + bytes([data[position] ^ 1 << bit]) + data[position + 1 :]
