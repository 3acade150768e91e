import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ragcache.store.keys import Key, checked_id, digest, fingerprint, span_id, weights_id

TOKENS = st.lists(st.integers(0, 3), max_size=3)
INPUTS = st.tuples(st.sampled_from("ab"), st.sampled_from([digest(1), digest(2)]), TOKENS, TOKENS)


@given(INPUTS, INPUTS)
def test_two_keys_are_equal_only_if_all_that_decides_their_kv_is(first, second):
    one, other = (Key.derive(model, tenant, digest(0), *tokens) for model, tenant, *tokens in (first, second))
    assert (one.content == other.content) == (first == second)


@given(st.text(st.characters(), min_size=1))
def test_a_span_id_is_safe_in_a_path_and_ignores_outer_white_space(text):
    assert checked_id(span_id(text)) == span_id(f"\n {text}\t") != span_id(f"x{text}")


@pytest.mark.parametrize("part", ["../" + "a" * 29, "a" * 31, "A" * 32, "a" * 32 + "\n", None])
def test_a_key_cannot_name_a_path(part):
    with pytest.raises(ValueError, match="32 hexadecimal"):
        Key(digest(1), part, digest(2))


def test_the_fingerprint_follows_the_checkpoints_content_and_not_its_place(tiny_model, tmp_path):
    def identify(folder, dtype="float32"):
        return fingerprint(folder, weights_id(folder), dtype)

    copy = shutil.copytree(tiny_model, tmp_path / "copy")
    seen = [identify(copy)]
    assert seen == [identify(Path(tiny_model))]
    seen.append(identify(copy, "bfloat16"))
    config = json.loads((copy / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] += 1
    (copy / "config.json").write_text(json.dumps(config))
    seen.append(identify(copy))
    for name in ("tokenizer.json", "model.safetensors"):
        with (copy / name).open("ab") as file:
            file.write(b" ")
        seen.append(identify(copy))
    assert len(set(seen)) == 5
