from fnmatch import fnmatchcase

import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from gateway.common.patterns import MAX_NAME_CHARS, matches, matching
from tests.support.model import say
from tests.support.work import lines_run

CHARACTERS = "ab-!^]\\[é\n"
SETS = st.text(CHARACTERS, max_size=5).map("[{}]".format)
GLOBS = st.lists(st.sampled_from([*CHARACTERS, "*", "*", "?"]) | SETS, max_size=4).map("".join)


@settings(max_examples=600)
@given(st.lists(GLOBS, max_size=3), st.lists(st.text(CHARACTERS, max_size=4), max_size=8))
@example(["a*", "*b"], ["", "a", "ba", "bab"])
@example(["[]-a]", "[!]"], ["^", "[!]", "b"])
def test_a_list_matches_what_fnmatch_does(globs, names):
    # fnmatch drops a backward range, and then takes a `!` that followed it for the start of the set.
    assume(not any(f"{low}-{high}!" in glob for glob in globs for low in CHARACTERS for high in CHARACTERS))

    for name in [*names, *CHARACTERS]:
        assert matches(globs, name) == (name in globs or any(fnmatchcase(name, glob) for glob in globs)), name
    assert matching(globs, names) == [name for name in names if matches(globs, name)]


def test_a_glob_costs_the_same_however_wide_its_ranges_are():
    def cost(last):
        globs = [f"{number}" + f"[ -{last}]" * 24 for number in range(40)]
        return lines_run(lambda: matches(globs, "1" + "a" * 24))

    assert cost("\uffee") <= cost("z") * 1.1


@pytest.mark.parametrize("step", ["*a", "[ -\uffee]", "[", "?*", "[!b]*"])
def test_the_work_is_linear_in_the_globs(step):
    def cost(count):
        globs = [f"{step * (120 // len(step))}{number}" for number in range(count)]
        return lines_run(lambda: matches(globs, "a" * 64))

    assert cost(1000) <= cost(100) * 10.5


def test_a_name_past_the_limit_matches_only_itself_and_a_lone_star():
    longest = "a" * MAX_NAME_CHARS

    assert matches(["*a"], longest)
    assert [matches([each], longest + "a") for each in ("*a", "*", longest + "a")] == [False, True, True]


def test_a_pinned_tokens_wide_globs_choose_its_tools(serve, model):
    gateway = serve(keys=[{"name": "web", "key": "web-secret-for-tests"}])
    browser = gateway.using(gateway.create_session("s1", model="agent")["token"])
    model.will(say("Hi"))

    browser.chat("Hi", model="agent", allow=[f"{first}" + "[ -\uffee]" * 9 for first in "abc"])

    assert model.last.tool_names == ["calculator"]
