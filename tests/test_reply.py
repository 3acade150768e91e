from hypothesis import given
from hypothesis import strategies as st

from ragcache.reply import Reply

LETTERS = "ab é🚢"


@given(st.text(LETTERS), st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=1))
def test_the_pieces_join_to_the_text_before_the_stop_string(text, stop):
    """Each token is one byte, so characters and stop strings are split across tokens."""
    pieces = []
    reply = Reply(lambda tokens: bytes(tokens).decode(errors="replace"), list(b"prompt"), stop, pieces.append)
    for token in text.encode():
        if not reply.stopped:
            reply.add(token)
    assert reply.finish() == "".join(pieces) == (text.partition(stop[0])[0] if stop else text)
    assert reply.stopped == any(string in text for string in stop)
