import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelrank.hipdnn.descriptors.editing import set_in_list, sort_list

PATH = ("rankers", "default")
LISTS = st.sampled_from([[], ["old"], ["a", "OLD", "b"], ["a"], "a", "old"])
RANKERS = st.none() | st.dictionaries(st.sampled_from(["default", "gfx950"]), LISTS)
TRICKY = st.dictionaries(
    st.text('"{}[],:\\é', max_size=3), st.just({"rankers": {"default": ["old"]}}) | st.text('"]}'), max_size=2
)


def shared_start(a, b):
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


@given(
    TRICKY, RANKERS, st.sampled_from([None, 0, 2, 4, "\t"]), st.sampled_from(["\n", "\r\n"]), st.booleans()
)
def test_only_the_list_changes(others, rankers, indent, newline, first):
    ours = {} if rankers is None else {"rankers": rankers}
    document = {"id": "old"} | (ours | others if first else others | ours)
    text = "\ufeff" + json.dumps(document, indent=indent, ensure_ascii=False).replace("\n", newline) + newline
    listed = (rankers or {}).get("default", [])
    listed = [listed] if isinstance(listed, str) else listed
    expected = ["new" if item.lower() == "old" else item for item in listed]
    expected += ["new"] * ("new" not in expected)
    edited = set_in_list(text, PATH, "new", "old")
    assert json.loads(edited[1:]) == document | {"rankers": (rankers or {}) | {"default": expected}}
    kept = shared_start(text, edited) + shared_start(text[::-1], edited[::-1])
    assert kept >= len(text) - len('"old"')
    assert edited.count("\n") == edited.count(newline)
    assert set_in_list(edited, PATH, "new", "new") == edited


@pytest.mark.parametrize("indent", [2, None])
def test_a_list_inside_a_slot_is_extended_and_sorted_in_the_files_style(indent):
    def document(*ids):
        return json.dumps({"slots": [{"name": "a"}, {"rankers": {"default": ids}}]}, indent=indent)

    path = ("slots", 1, *PATH)
    assert sort_list(set_in_list(document("ccc", "a"), path, "bb", None), path, str) == document(
        "a", "bb", "ccc"
    )


@pytest.mark.parametrize("indent", [2, 4, "\t", None])
@pytest.mark.parametrize(
    "before",
    [{}, {"rankers": {"gfx942": ["a"]}}, {"rankers": {"default": ["a"]}}, {"rankers": {"default": "a"}}],
)
def test_additions_follow_the_files_style(before, indent):
    edited = set_in_list(json.dumps({"id": "x"} | before, indent=indent), PATH, "new", None)
    assert edited == json.dumps(json.loads(edited), indent=indent)
